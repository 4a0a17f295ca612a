"""A whole sampled decision as C and as WebAssembly, against peers: python -m benchmarks.compiled [FOLDER]

It needs `make test-hosts` and `pip install emx-onnx-cgen`. FOLDER keeps the networks for another run.
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import rlserve
from benchmarks import networks
from tests.hosts.build import run
from tests.hosts.compiled.toolchains import on_cortex_m

HERE = Path(__file__).parent
CASES = [*networks.CASES[:2], networks.GRU]
NATIVE = ["gcc", "-O3", "-march=native"]


def build_peer(case, folder):
    """The bare network from emx-onnx-cgen, with no allocation, and a function that feeds its state back."""
    model = onnx.load(case.bare(folder))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    del model.graph.value_info[:]
    onnx.save(model, folder / "peer.onnx")
    options = ["--large-temp-threshold=0", "--large-weight-threshold=0", "--fp32-accumulation-strategy=simple"]
    run(
        sys.executable,
        "-m",
        "emx_onnx_cgen",
        "compile",
        "--model-name=peer",
        *options,
        folder / "peer.onnx",
        folder / "peer.c",
    )
    arrays = {"obs": "obs", "h": "state[side]", "next_h": "state[!side]", "out": "out"}
    arguments = ", ".join(f"(void *){arrays[each.name]}" for each in (*model.graph.input, *model.graph.output))
    with (folder / "peer.c").open("a") as source:
        source.write(
            f"\nfloat state[2][{case.memory or 1}], out[{case.outputs}];\n"
            f"void peer_step(const float *obs) {{ static int side; peer({arguments}); side = !side; }}\n"
        )


def turns(*command):
    """Nanoseconds for each turn and contender, after a third of the turns have warmed up."""
    times = np.loadtxt(io.StringIO(run(*command)))
    return times[len(times) // 3 :].T


def row(case, folder):
    if not case.bare(folder).exists():
        networks.build(case, folder)
    policy = case.policy(folder)
    build_peer(case, folder)
    for name, options in (("same", {}), ("fused", {"fma": True}), ("web", {"target": "wasm"})):
        rlserve.compile(policy, folder, name=name, **options)
    run(*NATIVE, "-I.", "-c", HERE / "race.c", "same.c", "fused.c", cwd=folder)
    over_peer = []
    for level in ("-O2", "-O3"):
        run(*NATIVE, level, "-ffast-math", "peer.c", "race.o", "same.o", "fused.o", "-lm", "-o", "race", cwd=folder)
        fused, same, peer = turns(folder / "race", 300, 3000 if case.discrete else 100)
        over_peer.append(f"{np.median(peer / fused):.2f}")
    wasm, general = turns("node", HERE / "race.mjs", folder / "web.wasm", policy, 150)
    cells = [f"{np.median(a):,.0f} ns, {np.median(b / a):.2f}" for a, b in ((same, fused), (wasm, general))]
    return [case.name, f"{np.median(fused):,.0f} ns", *over_peer, *cells, on_cortex_m(folder, HERE / "count.c")]


if __name__ == "__main__":
    print("| network | --fma | over the peer at -O2 | at -O3 | C, over --fma | actSync, over ONNX | M4F instructions |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            print(f"| {' | '.join(row(case, Path([*sys.argv, scratch][1]).resolve()))} |", flush=True)
