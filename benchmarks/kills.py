"""Kills real jobs at random moments, and checks after each that nothing is lost and that the job can go on.

    python -m benchmarks.kills [--kills 200] [--seed 0] [--sabotage]

Half of each job's kills come at a uniform moment of its processor time. Writing takes little of that, so the others
come up to a millisecond after one of its changes to a file, picked at random. A kernel timer sends the SIGKILL, which
needs Linux. A job that ends first does not count, and another moment is drawn. Every job and check is a fork of this
process, which imports TensorFlow once and never uses it.
"""

import argparse
import collections
import contextlib
import ctypes
import dataclasses
import functools
import gc
import importlib
import itertools
import json
import os
import random
import resource
import shutil
import signal
import struct
import sys
import tempfile
import time
from pathlib import Path

from rlserve_runtime.support.extras import prepare_tensorflow

prepare_tensorflow("This benchmark")

from benchmarks import kill_jobs  # noqa: E402
from rlserve_exporters import atomic  # noqa: E402
from rlserve_runtime.acting import log  # noqa: E402
from tests.support.faults import before_each_change, forked, leftovers  # noqa: E402

SLOW_IMPORTS = ("tf2onnx", "rlserve.adopting", "rlserve.training.loop", "rlserve_runtime.compiler.from_onnx.walk")
COLUMNS = ("kills", "temporary files", "torn line", "failed")


def kill_after(seconds, clock):
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGKILL, 0).ljust(64, b"\0")
    when = struct.pack("4l", 0, 0, *divmod(int(seconds * 1e9) + 1, 10**9))
    assert libc.timer_create(clock, event, ctypes.byref(timer)) == 0
    return lambda: libc.timer_settime(timer, 0, when, None)


def attempt(job, folder, prepare):
    """Runs the job in a fresh copy of its folder, with its output kept beside that."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(folder.with_name("start"), folder)

    def run():
        os.chdir(folder)
        with folder.with_name("output").open("w") as output:
            os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
        with prepare():
            job.run()

    status = forked(run)
    assert status in (0, -signal.SIGKILL), folder.with_name("output").read_text()
    return status != 0


@contextlib.contextmanager
def measured(report):
    """Writes down the processor time that a job takes, and how many changes it makes to files."""
    changes, start = itertools.count(), time.process_time()
    before_each_change(lambda: next(changes))
    yield
    report.write_text(json.dumps([time.process_time() - start, next(changes)]))


@contextlib.contextmanager
def doomed(seconds, change):
    """Kills a job after that much processor time or, with `change`, that long after its change of that number."""
    if change is None:
        kill_after(seconds, time.CLOCK_PROCESS_CPUTIME_ID)()
    else:
        start, changes = kill_after(seconds, time.CLOCK_MONOTONIC), itertools.count()
        before_each_change(lambda: next(changes) == change and start())
    yield


def survives(job, folder):
    def check():
        os.chdir(folder)
        job.check(folder.with_name("output").read_text())
        assert not leftovers(folder), "leftovers were not swept"

    return forked(check) == 0


def torment(job, folder, kills, rng):
    report, counts = folder.with_name("report"), collections.Counter()
    attempt(job, folder, lambda: measured(report))
    seconds, changes = json.loads(report.read_text())
    while counts["kills"] < kills:
        aimed = counts["kills"] % 2
        moment = (10 ** rng.uniform(-5, -3), rng.randrange(changes)) if aimed else (rng.uniform(0, seconds), None)
        if attempt(job, folder, functools.partial(doomed, *moment)):
            found = (True, bool(leftovers(folder)), kill_jobs.has_torn_line(folder), not survives(job, folder))
            counts.update(itertools.compress(COLUMNS, found))
    return counts


def sabotage():
    """Writes as a careless program would: files in place, and the log through a buffer."""

    def commit(staged, destination):
        if staged.is_dir():
            shutil.rmtree(destination, ignore_errors=True)
            shutil.copytree(staged, destination)
            return
        with destination.open("wb", buffering=0) as file, staged.open("rb") as source:
            shutil.copyfileobj(source, file, 16)

    write, waiting = log.DecisionLog.write, []

    def write_late(*arguments):
        while waiting:
            write(*waiting.pop())
        waiting.append(arguments)

    atomic.commit, log.DecisionLog.write = commit, write_late


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Only the jobs whose names have this text.")
    parser.add_argument("--sabotage", action="store_true", help="Write carelessly, to see the checks fail.")
    arguments = parser.parse_args()
    rng, total = random.Random(arguments.seed), collections.Counter()
    jobs = [job for job in kill_jobs.JOBS if arguments.only in job.name]

    def show(name, cells):
        print("|", " | ".join(map(str, [name, *cells])), "|", flush=True)

    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # Or each child would go through all of TensorFlow's objects.
    with tempfile.TemporaryDirectory() as root:
        Path(root, "start").mkdir()
        assert forked(lambda: (os.chdir(Path(root, "start")), kill_jobs.make_start())) == 0
        show("job", COLUMNS)
        for job in jobs:
            kills = round(arguments.kills * job.share / sum(each.share for each in jobs))
            if arguments.sabotage:
                job = dataclasses.replace(job, run=lambda run=job.run: (sabotage(), run()))
            total += (counts := torment(job, Path(root, "job"), kills, rng))
            show(job.name, [counts[column] for column in COLUMNS])
    show("all", [total[column] for column in COLUMNS])
    print(f"{sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / 60:.1f} minutes of processor time")
    sys.exit(bool(total["failed"]))


if __name__ == "__main__":
    main()
