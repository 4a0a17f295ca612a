"""The generated source is clean under AddressSanitizer, UBSan and ThreadSanitizer, and planted faults are not."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.cli import ROOT
from tests.support.corpus import CORPUS, path_of

TILES = [
    ("8-64-64-4", "cuda:1", 131, False),
    ("others/48-512-256-128-12", "cuda:1", 67, False),
    ("48-256-LSTM128-12", "cuda:1", 35, False),
    ("sequences", "cuda:2", 35, False),
    ("recurrent", "cuda:1", 35, True),
    ("stacked_frames", "cuda:1", 9, True),
    ("48-256-LSTM128-12", "cuda:2", 19, True),
]


def run(sanitizer, cases, *fault):
    """Python and numpy are not instrumented, but the sanitizer's library must be loaded before them."""
    environment = os.environ | {
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if sanitizer:
        names = [f"lib{sanitizer[0]}san.so", "libstdc++.so"]
        paths = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
        environment |= {"SHIM_SANITIZER": sanitizer, "LD_PRELOAD": " ".join(paths)}
    listed = [(str(path_of(name)), *rest) for name, *rest in cases]
    command = [
        sys.executable,
        "-m",
        "tests.cuda.under_sanitizer",
        json.dumps(listed),
        *[json.dumps(fault)] * bool(fault),
    ]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("part", range(4))
def test_every_policy_is_clean_with_blocks_in_both_orders(sanitizer, part):
    cases = [*((name, "cuda:0", 7, False) for name in CORPUS), *TILES][part::4]
    result = run(sanitizer, cases)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, len(cases)), result.stdout + result.stderr


LAYER_BARRIER, STORE = (
    "    finish_copies();\n    __syncthreads();\n",
    "((float *)port.data)[(tile.first_row + r) * SIZE + i]",
)
# The sanitizer, the text to replace, its replacement, and what must then be reported.
FAULTS = {
    "no barrier in a layer": ("thread", LAYER_BARRIER, "", "data race"),
    "no barrier between loops": ("thread", "\n\n    __syncthreads();\n    #pragma", "\n#pragma", "data race"),
    "one slab for two": ("thread", "(tile.side ^ 1) * SLAB", "tile.side * SLAB", "data race"),
    "a divergent barrier": ("", LAYER_BARRIER, "if (threadIdx.x) __syncthreads();", "divergent"),
    "past shared memory": ("address", "tile.slabs + 2 * SLAB;", "tile.slabs + 2 * SLAB + 4;", "heap-buffer-overflow"),
    "past the last row": ("address", "(r < live ? r : live - 1)", "r", "heap-buffer-overflow"),
    "misaligned": ("address", "(float *)(tile.rows + ROWS);", "(float *)(tile.rows + ROWS) - 1;", "misaligned"),
    "a race between blocks": ("", STORE, "((float *)port.data)[r * SIZE + i]", "order of the blocks"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    sanitizer, text, replacement, report = FAULTS[fault]
    result = run(sanitizer, [("48-256-LSTM128-12", "cuda:0", 9, False)], text, replacement)
    assert result.returncode
    assert report in result.stderr
