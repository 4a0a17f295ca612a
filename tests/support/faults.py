"""Ways to make a write fail or stop short. They need a POSIX system."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from rlserve_exporters.atomic import STAGING_PREFIX

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "ctypes.dlsym"}
_NOBODY = 65534


def contents(folder):
    """Each file's bytes by its relative path, hidden ones too."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def leftovers(folder):
    return sorted(folder.rglob(f"{STAGING_PREFIX}*"))


def before_each_change(call):
    """From now on, calls this before Python makes, opens for writing, moves or removes a file. It cannot be undone."""

    def hook(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            call()

    sys.addaudithook(hook)


def forked(job):
    """Runs it in a child, and returns the exit status: 1 if it raised, or minus the signal that ended it."""
    sys.stdout.flush()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        signal.alarm(600)
        job()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def killed_at(number, job):
    """Runs it in a child that is killed before that change to a file, counted from 0. False if it made fewer."""

    def doomed():
        left = iter(range(number))
        before_each_change(lambda: next(left, None) is None and os.kill(os.getpid(), signal.SIGKILL))
        job()

    status = forked(doomed)
    assert status in (0, -signal.SIGKILL)
    return status != 0


def as_kills_would_leave(folder, job):
    """Copies of the folder from before each change that the job makes to it. It is far quicker than a kill for each."""
    copies, numbers, busy = folder.with_name(f"{folder.name} copies"), itertools.count(), threading.Lock()

    def copy():
        if busy.acquire(blocking=False):
            shutil.copytree(folder, copies / str(next(numbers)))
            busy.release()

    assert forked(lambda: (before_each_change(copy), job(), copy())) == 0
    return list(copies.iterdir())


@contextlib.contextmanager
def files_limited_to(size):
    """As on a disk that fills up, a write stops short at this size, and the next one fails."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(folder, but=None):
    """Permissions do not stop root, who therefore acts as another user meanwhile. Make it in `reachable_folder`."""
    modes, is_root = {path: path.stat().st_mode for path in [folder, *folder.rglob("*")]}, os.geteuid() == 0
    for path, mode in modes.items():
        path.chmod(mode if path.name == but else mode & ~0o222)
    if is_root:
        os.setresuid(_NOBODY, _NOBODY, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        for path, mode in modes.items():
            path.chmod(mode)


@contextlib.contextmanager
def reachable_folder():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)
