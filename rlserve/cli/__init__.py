"""The `rlserve` command. Each subcommand has a module, and imports what is slow only when it runs."""

import contextlib
import io
import signal
import sys
import traceback
import warnings

import click

from rlserve.cli import adopt, bench, check, compile, devices, eval, export, inspect, replay, serve, train, vectors
from rlserve.cli.output import COULD_NOT_RUN, print_error, printable
from rlserve_runtime.errors import Error
from rlserve_runtime.format.versions import READABLE_FORMATS, RELEASE

_VERSION = f"%(prog)s %(version)s (reads model format {', '.join(map(str, READABLE_FORMATS))})"


@click.group(
    commands=[
        module.command
        for module in (train, export, adopt, compile, inspect, check, eval, bench, serve, replay, devices, vectors)
    ]
)
@click.version_option(RELEASE, message=_VERSION)
def app() -> None:
    """Ship a reinforcement-learning policy as one file that acts the same everywhere.

    \b
    Example:
      rlserve train ppo --env CartPole-v1
      rlserve export models/ppo -o cartpole.onnx
      rlserve adopt theirs.onnx -o policy.onnx
      rlserve check policy.onnx --against contract.json
    """


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may have letters that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            try:
                app(arguments, prog_name="rlserve", standalone_mode=False, max_content_width=120)
            finally:
                _flush_output()
            sys.exit(0)
        except click.ClickException as error:
            error.show()
            sys.exit(COULD_NOT_RUN)
        except click.Abort:  # Ctrl-C. Left to itself, click would exit with 1.
            sys.exit(128 + signal.SIGINT)
        except (Error, OSError, MemoryError) as error:
            print_error(str(error) or type(error).__name__)
            sys.exit(COULD_NOT_RUN)
        except Exception:  # A fault of rlserve's own. Python would exit with 1, which means a failed check.
            traceback.print_exc()
            sys.exit(COULD_NOT_RUN)


def _flush_output() -> None:
    """Left to Python's exit, a full disk would give status 120, and a message in Python's terms."""
    try:
        print(end="", flush=True)
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # Or Python would try again.
        raise Error(f"Cannot write the output: {error.strerror}.") from error


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)
