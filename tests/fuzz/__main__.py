"""Fuzzes one parser with atheris: python -m tests.fuzz TARGET SECONDS. `.ci/fuzz` runs them all.

The corpus, and each kind of input that lets another exception out, are kept in build/fuzz/TARGET.
"""

import hashlib
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter, deque
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rlserve", "rlserve_runtime", "rlserve_exporters"]):
    from tests.fuzz.edits import edited
    from tests.fuzz.targets import TARGETS

    name, seconds = sys.argv[1], float(sys.argv[2])
    target, kept, scratch = TARGETS[name], Path("build/fuzz", name), tempfile.TemporaryDirectory()
    (kept / "corpus").mkdir(parents=True, exist_ok=True)
    seeds = target.seeds()
    for seed in seeds:  # These runs also import what the target imports on demand.
        (kept / "corpus" / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
        target.run(seed, Path(scratch.name))

outcomes, faults, accepted = Counter(), set(), deque(maxlen=500)
end = time.process_time() + seconds  # Processor time, so that a busy machine does not shorten the search.


def try_one(data):
    try:
        passed = target.run(data, Path(scratch.name))
        outcomes["accepted" if passed else "refused"] += 1
        accepted.extend([data] * passed)
    except Exception as error:
        outcomes["faults"] += 1
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
        if (fault := f"{type(error).__name__}-{Path(own[-1].filename).stem}-{own[-1].lineno}") not in faults:
            faults.add(fault)
            (kept / fault).write_bytes(data)
            traceback.print_exc(limit=-4, chain=False)
    if time.process_time() > end:
        counts = ", ".join(f"{outcomes[key]:,} {key}" for key in ("accepted", "refused", "faults"))
        print(f"{name}: {outcomes.total():,} inputs in {seconds:g} s: {counts}", *sorted(faults), flush=True)
        scratch.cleanup()
        os._exit(bool(faults))  # libFuzzer takes any other way out for a crash.


def mutate(data, most, seed):
    rng = random.Random(seed)
    if accepted and rng.random() < 0.5:  # Most of a corpus is refused early, and so are its edits.
        data = rng.choice(rng.choice([accepted, seeds]))
    return ((rng.random() < 0.6 and edited(data, rng)) or atheris.Mutate(data, most))[:most]


flags = [
    "-max_len=20000",
    "-len_control=0",
    "-timeout=120",
    "-rss_limit_mb=4096",
    "-verbosity=0",
    f"-artifact_prefix={kept}/",
]
atheris.Setup([sys.argv[0], str(kept / "corpus"), *flags], try_one, custom_mutator=mutate)
atheris.Fuzz()
