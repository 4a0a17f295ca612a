"""The base install on a Python that has been stripped of what Windows lacks. No test runs on Windows itself."""

import os

import pytest

from rlserve_runtime.format import checksum
from tests.support import main_job
from tests.support.cli import python
from tests.support.native import need_extension

WITHOUT_POSIX = """
import os, runpy, signal, socket, sys, time, warnings

# These ask which system they are on, and so may use what it has.
import ctypes, filelock, typer, numpy, onnx, onnxruntime, pathlib, selectors, shutil, subprocess, tarfile, tempfile

for name in "fcntl grp posix pty pwd readline resource syslog termios tty".split():
    sys.modules[name] = None
lacking = {
    os: '''chown confstr fchmod fchown fdatasync fork forkpty getegid geteuid getgid getloadavg getpgid getuid killpg
        lockf mkfifo nice pathconf posix_fadvise posix_fallocate pread pwrite readv register_at_fork sched_getaffinity
        sched_setaffinity sched_yield setsid statvfs sync sysconf uname wait wait4 writev
        O_CLOEXEC O_DIRECTORY O_DSYNC O_NOFOLLOW O_NONBLOCK O_PATH O_SYNC O_TMPFILE WNOHANG''',
    signal: "alarm pause pthread_kill pthread_sigmask setitimer SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1 SIGXFSZ",
    socket: "AF_UNIX",
    time: "clock_gettime tzset",
}
for module, names in lacking.items():
    for name in names.split():
        vars(module).pop(name, None)

warnings.filterwarnings("error", category=EncodingWarning, module="rlserve")  # Text in the locale's encoding.
if sys.argv[2] == "onnxruntime":
    sys.modules["rlserve_runtime.engines.native._core"] = None
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_the_main_job_needs_nothing_of_posix(engine, tmp_path):
    if engine == "native":
        need_extension()
    environment = os.environ | {"PYTHONWARNDEFAULTENCODING": "1", "PYTHONIOENCODING": "cp1252"}
    output = python(WITHOUT_POSIX, main_job.__file__, engine, cwd=tmp_path, env=environment, encoding="cp1252")
    assert output.splitlines()[-1] == engine


def test_a_saved_models_files_are_hashed_in_one_order_on_every_system(tmp_path):
    names = ["Z", "a.b", "a/b", "aZ"]  # Windows sorts its paths without case, and its separator comes after Z.
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(name.encode())
    assert [part.decode() for part in checksum.saved_model_parts(tmp_path)] == names
