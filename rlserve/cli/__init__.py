"""The `rlserve` command. Each subcommand has a module, and imports what is slow only when it runs."""

import contextlib
import io
import sys
import traceback
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rlserve.cli import (
    adopt,
    bench,
    check,
    compile,
    devices,
    eval,
    export,
    init,
    inspect,
    replay,
    serve,
    train,
    vectors,
)
from rlserve.cli.output import COULD_NOT_RUN, print_error
from rlserve_runtime.errors import Error
from rlserve_runtime.format.versions import READABLE_FORMATS, RELEASE
from rlserve_runtime.support.messages import printable

_COMMANDS_BY_JOB = {
    "Make a policy": {"init": init, "train": train, "export": export, "adopt": adopt},
    "Test it": {"inspect": inspect, "check": check, "eval": eval, "bench": bench, "replay": replay},
    "Ship it": {"serve": serve, "compile": compile, "vectors": vectors, "devices": devices},
}


class _GroupedByJob(TyperGroup):
    """Lists the commands in groups. Typer's own grouping needs rich help, which imports slowly and pipes badly."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, names in _COMMANDS_BY_JOB.items():
            with formatter.section(job):
                formatter.write_dl([(f"{name:7}", self.commands[name].get_short_help_str(100)) for name in names])


app = typer.Typer(
    cls=_GroupedByJob,
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for modules in _COMMANDS_BY_JOB.values():
    for name, module in modules.items():
        app.command(name)(module.command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"rlserve {RELEASE} (reads model format {', '.join(map(str, READABLE_FORMATS))})")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Ship a reinforcement-learning policy as one file that acts the same everywhere.

    \b
    Example:
      rlserve train ppo --env CartPole-v1
      rlserve export models/ppo -o cartpole.onnx
      rlserve adopt theirs.onnx -o policy.onnx
      rlserve check policy.onnx --against contract.json
      rlserve serve policy.onnx
    """


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may have letters that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            try:
                status = typer.main.get_command(app)(arguments, prog_name="rlserve", standalone_mode=False)
            finally:
                _flush_output()
            sys.exit(status or 0)  # Typer gives 130 after Ctrl-C.
        except typer.TyperException as error:  # A usage error.
            error.show()  # type: ignore[attr-defined]
            sys.exit(COULD_NOT_RUN)
        except (Error, OSError, MemoryError) as error:
            print_error(str(error) or type(error).__name__)
            sys.exit(COULD_NOT_RUN)
        except Exception:  # A bug in rlserve. Python would exit with 1, which means a failed check.
            traceback.print_exc()
            sys.exit(COULD_NOT_RUN)


def _flush_output() -> None:
    """Flushes stdout now. During Python's exit, a full disk would give status 120 and an unclear message."""
    try:
        print(end="", flush=True)
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # Or Python would try again.
        raise Error(f"Cannot write the output: {error.strerror}.") from error


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)
