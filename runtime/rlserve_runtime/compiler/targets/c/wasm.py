"""The WebAssembly form of a policy: the C source with an entry for JavaScript, and a manifest for the module."""

import json

from rlserve_runtime.compiler.targets.c.files import CFiles
from rlserve_runtime.compiler.targets.c.text import template
from rlserve_runtime.format import checksum
from rlserve_runtime.format.manifest import STATE
from rlserve_runtime.format.policy_file import MANIFEST_KEY

VERSION = 1
"""Of the module's exports, which docs/format.md describes."""


def wasm_source(files: CFiles) -> str:
    interface = files.interface
    starts = [interface.state_starts[STATE + entry.tensor] for entry in interface.manifest.state]
    addresses = [
        *(f"row.obs.{field.name}" for field in interface.observations),
        *(f"row.mask + {start}" for start in interface.mask_starts.values()),
        *(f"row.state + {start}" for start in starts),
        *(f"row.out.decision.{field.name}" for field in interface.results),
        "&row.out.decision.log_prob",
        *(f"row.out.state + {start}" for start in starts),
    ]
    names = {"name": interface.name, "NAME": interface.name.upper()}
    return f"{files.source}\n{template('wasm.c').substitute(names, addresses=', '.join(addresses))}"


def with_manifest(module: bytes, files: CFiles) -> bytes:
    """Appends the manifest as a custom section. Its `sha256` is then the module's."""
    extras = [{"dtype": field.dtype, "shape": field.shape} for field in files.interface.extras]
    document = json.loads(files.manifest.to_json()) | {"wasm": {"version": VERSION, "extras": extras}}
    del document["sha256"], document["reference"]  # The checksum comes last, where its digits are looked for.
    text = json.dumps(document | {"sha256": checksum.BLANK}, separators=(",", ":"))
    blank = module + b"\0" + _sized(_sized(MANIFEST_KEY.encode()) + text.encode())
    before, _, after = blank.rpartition(checksum.BLANK.encode())
    return before + checksum.digest([blank]).encode() + after


def _sized(data: bytes) -> bytes:
    """Puts the length in front, in LEB128. Five bytes hold any length that is allowed."""
    return bytes(len(data) >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7)) + data
