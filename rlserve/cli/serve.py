import logging
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import click

from rlserve.cli.arguments import PATH, policy_path, ray_address
from rlserve.cli.output import printable
from rlserve.serving.settings import Settings
from rlserve_runtime.engines.options import requested_options
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.noise import LIMIT
from rlserve_runtime.support.extras import require_extra

_COUNT = click.IntRange(1)
_TOKEN = "RLSERVE_TOKEN"


@click.command("serve", context_settings={"show_default": True})
@policy_path
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", metavar="N", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@click.option("--seed", metavar="S", type=click.IntRange(0, LIMIT - 1), default=0, help="Give all replicas the same.")
@click.option("--temperature", metavar="X", type=float, help="In place of the policy's default.")
@click.option("--epsilon", metavar="X", type=float, help="In place of the policy's default.")
@click.option("--deterministic", is_flag=True, help="Temperature 0 and epsilon 0.")
@click.option("--log", metavar="FILE", type=PATH, help="Append every decision to this file.")
@click.option(
    "--state",
    type=click.Choice(["refuse", "reset", "keep"], case_sensitive=False),
    default=Settings.state,
    help="For a snapshot that an earlier policy made in mid-episode.",
)
@click.option(
    "--poll",
    metavar="SECONDS",
    type=click.FloatRange(0, 86400),
    default=Settings.poll,
    help="Between looks for a new file. 0 never swaps.",
)
@click.option("--token-file", metavar="FILE", type=PATH, help=f"Require this bearer token. Or set {_TOKEN}.")
@click.option("--max-body", metavar="BYTES", type=_COUNT, default=Settings.max_body, help="Of one request.")
@click.option(
    "--read-timeout",
    metavar="SECONDS",
    type=click.FloatRange(0.1, 86400),
    default=Settings.read_timeout,
    help="For a request to arrive whole.",
)
@click.option("--max-batch", metavar="N", type=_COUNT, default=Settings.max_batch, help="Decisions in one batch.")
@click.option("--max-queue", metavar="N", type=_COUNT, default=Settings.max_queue, help="Decisions that may wait.")
@click.option("--threads", metavar="N", type=_COUNT, default=Settings.threads, help="For one batch.")
@ray_address
@click.option("--replicas", metavar="N", type=_COUNT, default=1, help="On Ray.")
def command(
    path: Path,
    host: str,
    port: int,
    deterministic: bool,
    token_file: Path | None,
    ray: str | None,
    replicas: int,
    **flags: Any,
) -> None:
    """Answer requests for decisions over HTTP, and follow the file when it is replaced.

    \b
    Example:
      rlserve serve cartpole.onnx --epsilon 0.1 --log decisions.jsonl
      curl localhost:8000/act -d '{"obs": [0, 0.1, -0.05, 0.2], "id": "request-81"}'
    """
    if replicas > 1 and ray is None:
        raise InputError("--replicas needs a cluster. Add --ray local, or --ray ADDRESS.")
    require_extra("serve", "rlserve serve")
    requested = requested_options(deterministic, flags["temperature"], flags["epsilon"], ())
    flags |= {
        "temperature": requested.temperature,
        "epsilon": requested.epsilon,
        "log": flags["log"] and flags["log"].absolute(),
    }
    settings = Settings(name=path.absolute().stem, token=_token(token_file), **flags)
    if not settings.token and not (host in ("localhost", "::1") or host.startswith("127.")):
        warnings.warn(f"Anyone who can reach {host} can ask for decisions. Set {_TOKEN}.", stacklevel=1)
    from rlserve.serving import local, reload

    reload.logger.handlers, reload.logger.propagate = [_Lines()], False
    reload.logger.setLevel(logging.INFO)
    if ray is None:
        local.serve(path, settings, host, port)
        return
    from rlserve.ray_cluster import connected
    from rlserve_runtime.acting.log import open_log

    watcher = reload.Watcher(path, settings)  # A bad file or log is refused before a cluster starts.
    if settings.log:
        open_log(settings.log)
    with connected(ray):
        require_extra("ray", "rlserve serve --ray", "fastapi", "aiohttp")
        from rlserve.serving import on_ray

        on_ray.serve(watcher, settings, host, port, replicas)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " * (record.levelno > logging.INFO)
        print(level + printable(record.getMessage()), file=sys.stderr, flush=True)
        if record.exc_info:
            traceback.print_exception(*record.exc_info)


def _token(file: Path | None) -> str | None:
    """Never an argument, which every user of the machine could read."""
    given = file.read_text(encoding="utf-8-sig", errors="replace") if file else os.environ.get(_TOKEN)
    if given is None:
        return None
    token = given.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{file or _TOKEN} must hold the token alone, as one line of ASCII.")
    return token
