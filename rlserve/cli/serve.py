import logging
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer

from rlserve.cli.arguments import (
    Deterministic,
    PolicyPath,
    RayAddress,
    SamplingSetting,
    path_option,
)
from rlserve.serving.settings import Settings
from rlserve_runtime.engines.options import requested_options
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.noise import LIMIT
from rlserve_runtime.support.extras import require_extra
from rlserve_runtime.support.messages import printable

_DAY = 86400
_TOKEN = "RLSERVE_TOKEN"


def command(
    path: PolicyPath,
    host: Annotated[str, typer.Option(metavar="TEXT", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")] = 8000,
    seed: Annotated[int, typer.Option(metavar="S", min=0, max=LIMIT - 1, help="Give every replica the same.")] = 0,
    temperature: SamplingSetting = None,
    epsilon: SamplingSetting = None,
    deterministic: Deterministic = False,
    log: Annotated[Path | None, path_option("Append every decision to this file.")] = None,
    rewards: Annotated[Path | None, path_option("Append what POST /reward gets to this file.")] = None,
    state: Annotated[
        Literal["refuse", "reset", "keep"],
        typer.Option(case_sensitive=False, help="For a snapshot that an earlier policy made in mid-episode."),
    ] = Settings.state,
    poll: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, max=_DAY, help="How often to look for a new file. 0 is never.")
    ] = Settings.poll,
    token_file: Annotated[Path | None, path_option(f"Require this bearer token. Or set {_TOKEN}.")] = None,
    max_body: Annotated[int, typer.Option(metavar="BYTES", min=1, help="The size of one request.")] = Settings.max_body,
    read_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=_DAY, help="The time for a request to arrive.")
    ] = Settings.read_timeout,
    max_batch: Annotated[int, typer.Option(metavar="N", min=1, help="Rows in a call or batch.")] = Settings.max_batch,
    max_queue: Annotated[int, typer.Option(metavar="N", min=1, help="Decisions that may wait.")] = Settings.max_queue,
    threads: Annotated[int, typer.Option(metavar="N", min=1, help="Threads for one batch.")] = Settings.threads,
    ray: RayAddress = None,
    replicas: Annotated[int, typer.Option(metavar="N", min=1, help="How many to run on Ray.")] = 1,
) -> None:
    """Serve decisions over HTTP, and reload the file when it is replaced.

    \b
    Example:
      rlserve serve cartpole.onnx --epsilon 0.1 --log decisions.jsonl --rewards rewards.jsonl
      curl localhost:8000/act -d '{"obs": [0, 0.1, 0, 0.2], "id": "request-81"}'
      curl localhost:8000/reward -d '{"decision_id": "s0-t0-request-81", "reward": 1}'
    """
    if replicas > 1 and ray is None:
        raise InputError("--replicas needs a cluster. Add --ray local, or --ray ADDRESS.")
    if log and rewards and os.path.realpath(log) == os.path.realpath(rewards):
        raise InputError(f"--log and --rewards both name {log}. Give each its own file.")
    require_extra("serve", "rlserve serve")
    requested = requested_options(deterministic, temperature, epsilon, ())
    settings = Settings(
        name=path.absolute().stem,
        seed=seed,
        temperature=requested.temperature,
        epsilon=requested.epsilon,
        log=log and log.absolute(),
        rewards=rewards and rewards.absolute(),
        state=state,
        token=_token(token_file),
        max_body=max_body,
        max_batch=max_batch,
        max_queue=max_queue,
        read_timeout=read_timeout,
        poll=poll,
        threads=threads,
    )
    if not settings.token and not (host in ("localhost", "::1") or host.startswith("127.")):
        warnings.warn(f"Anyone who can reach {host} can ask for decisions. Set {_TOKEN}.", stacklevel=1)
    from rlserve.serving import local, reload

    reload.logger.handlers, reload.logger.propagate = [_Lines()], False
    reload.logger.setLevel(logging.INFO)
    if ray is None:
        local.serve(path, settings, host, port)
        return
    from rlserve.ray_cluster import connected
    from rlserve.serving.rewards import RewardFile
    from rlserve_runtime.acting.log import open_log

    watcher = reload.Watcher(path, settings)  # A bad file or log is refused before a cluster starts.
    if settings.log:
        open_log(settings.log)
    if settings.rewards:
        RewardFile(settings.rewards)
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
    """Reads the token from the file or the environment. An argument would be visible to the machine's other users."""
    given = file.read_text(encoding="utf-8-sig", errors="replace") if file else os.environ.get(_TOKEN)
    if given is None:
        return None
    token = given.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{file or _TOKEN} must hold the token alone, as one line of ASCII.")
    return token
