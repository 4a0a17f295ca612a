import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def python(code, *arguments, **options):
    """Runs code in a new process, and returns its output."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **{"cwd": ROOT, **options})
    assert done.returncode == 0, done.stderr
    return done.stdout
