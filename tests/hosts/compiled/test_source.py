"""The C that `compile` writes is clean, stands alone, and needs no more memory than it says."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import rlserve
from tests.hosts.build import run
from tests.hosts.compiled import toolchains
from tests.hosts.compiled.in_c import InC
from tests.support.editing import edited
from tests.support.native import assert_agree, on_onnxruntime
from tests.support.needs import need_programs
from tests.support.originals import graph
from tests.support.policies import stored
from tests.support.random_graphs import random_graph, random_image_graph

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
SIZES = [
    "deterministic",
    "8-64-64-4",
    "recurrent",
    "beta_lstm",
    "linucb",
    "ml-agents",
    "nested",
    "mlagents/v3_attention_sorter.onnx",
]


@pytest.mark.parametrize("name", ["deterministic", "recurrent", "48-256-LSTM128-12", "c51"])
@pytest.mark.parametrize(
    "compiler",
    [
        "gcc -std=c99 -O3 -march=native",
        "gcc -std=c99 -O2 -DRLSERVE_NO_VECTORS",
        "g++ -std=c++11 -O2 -x c++",
        "clang -std=c99 -O2 -march=native",
        "clang -std=c++20 -O0 -x c++",
        "aarch64-linux-gnu-gcc -std=c99 -O2",
        f"{toolchains.FOR_CORTEX_M} -std=c99",
        f"{toolchains.FOR_CORTEX_M} -O0",
    ],
)
def test_it_has_no_warning_no_import_and_no_mutable_global(tmp_path, name, compiler):
    need_programs(compiler.split()[0])
    rlserve.compile(stored(name), tmp_path, name="policy", weights="float16" if "LSTM" in name else "float32")
    run(*compiler.split(), *STRICT, "-c", "policy.c", cwd=tmp_path)
    symbols = [line.split()[-2:] for line in run("nm", tmp_path / "policy.o").splitlines()]
    assert [each for each in symbols if each[0] not in "tr" and not (each[0] in "TR" and "policy_" in each[1])] == []


@pytest.mark.parametrize("name", SIZES)
def test_the_stack_and_the_flash_are_within_what_it_says(tmp_path, policy_at, name):
    need_programs("gcc", "clang")
    flash = rlserve.compile(policy_at(name), tmp_path, name="policy").footprint.flash
    shutil.copy(Path(__file__).with_name("stack.c"), tmp_path)
    printed = {"Cortex-M4F": toolchains.on_cortex_m(tmp_path, "stack.c", "policy.c")}
    for compiler in ("gcc -O0", "clang -O0", "gcc -O3 -march=native", "clang -O2"):
        run(*compiler.split(), "stack.c", "policy.c", cwd=tmp_path)
        printed[compiler] = run(tmp_path / "a.out")
    measured = int(run("size", tmp_path / "board.elf").splitlines()[1].split()[0])
    for compiler, line in printed.items():
        used, stated = map(int, line.split())
        assert 0 < used <= stated, compiler
    assert measured <= flash <= 1.3 * measured
    assert name != "8-64-64-4" or measured < 40_000


def can_be_adopted(seed):
    """`adopt` refuses a recurrent op that keeps no state."""
    return not {node.op_type for node in onnx.load_from_string(random_graph(seed)[0]).graph.node} & {
        "RNN",
        "GRU",
        "LSTM",
    }


@pytest.mark.parametrize("seed", [*filter(can_be_adopted, range(30)), *range(100, 124)])
def test_random_graphs_agree_with_onnxruntime(tmp_path, seed):
    model, feed = random_graph(seed) if seed < 100 else random_image_graph(seed, rows=61)
    expected, original = on_onnxruntime(model, feed), onnx.load_from_string(model)
    spec = {
        "observations": [{"name": name, "source": name} for name in feed],
        "actions": [{"name": name, "source": name, "distribution": "deterministic"} for name in expected],
    }
    onnx.save(original, tmp_path / "graph.onnx")
    rlserve.adopt(tmp_path / "graph.onnx", path := tmp_path / "policy.onnx", spec)
    policy = InC(path, tmp_path, ["gcc", "-O1", *[["-march=native"], ["-DRLSERVE_NO_VECTORS"], []][seed % 3]])
    if seed >= 100:
        (tmp_path / "main.c").write_text('#include "policy.c"\nint main(void) { return policy_self_test(); }')
        run("gcc", "-march=native", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "main.c", cwd=tmp_path)
        run(tmp_path / "a.out")
    step = {"obs": {name: x.reshape(len(x), -1) for name, x in feed.items()}, "mask": {}, "reset": []}
    (result,) = policy.play(policy.agents(0, range(61)), [step])
    assert_agree({name: x.reshape(expected[name].shape) for name, x in result["action"].items()}, expected)


def test_several_policies_link_into_one_program(tmp_path):
    for name in ("recurrent", "retrained"):
        rlserve.compile(stored(name), tmp_path)
    (tmp_path / "main.cpp").write_text(
        '#include "recurrent.h"\n#include "retrained.h"\n#include <cstdio>\n'
        "int main() { std::puts(retrained_manifest()); return recurrent_self_test() | retrained_self_test(); }"
    )
    run("gcc", "main.cpp", "recurrent.c", "retrained.c", cwd=tmp_path)
    assert json.loads(run(tmp_path / "a.out"))["id"] == rlserve.load(stored("retrained")).manifest["id"]


def test_a_source_file_refuses_the_header_of_another_policy(tmp_path):
    for name, target in (("recurrent", "c"), ("retrained", "library")):
        rlserve.compile(stored(name), tmp_path, name="policy", target=target)
    with pytest.raises(AssertionError, match="is from another run of rlserve compile"):
        run("gcc", "-c", "policy.c", cwd=tmp_path)


def test_a_label_names_the_value_that_a_decision_has(tmp_path):
    onnx.save(graph("g (float[B, 5] x) => (float[B, 5] y) { y = Tanh(x) }"), tmp_path / "logits.onnx")
    action = {"name": "go", "sizes": [3, 2], "start": [-1, 0], "labels": ["-x", "stay", "+x", "walk", "jump"]}
    rlserve.adopt(tmp_path / "logits.onnx", tmp_path / "p.onnx", {"actions": [action]})
    rlserve.compile(tmp_path / "p.onnx", tmp_path)
    (tmp_path / "main.c").write_text("""#include "p.c"
        int main(void) {
            p_agent agent;
            p_obs obs = {{0}};
            p_decision decision;
            uint8_t mask[P_CHOICES] = {[P_GO_MASK_MINUS_X] = 1, [P_GO_MASK_JUMP] = 1};
            int status = p_init(&agent, 0, 0) || p_act(&agent, &obs, mask, &decision);
            return status || decision.go[0] != P_GO_MINUS_X || decision.go[1] != P_GO_JUMP || P_GO_PLUS_X != 1;
        }""")
    run("gcc", "main.c", cwd=tmp_path)
    assert run(tmp_path / "a.out") == ""


def test_csharp_refuses_to_act_on_a_copy_of_an_agent(tmp_path):
    library = rlserve.compile(stored("gaussian"), tmp_path, name="policy", target="library").files[-1]
    (tmp_path / "Main.cs").write_text("foreach (var each in new Policy.Agent[1]) each.Reset();")
    with pytest.raises(AssertionError, match="CS1657"):
        toolchains.on_dotnet(tmp_path, library.parent)


def test_the_self_test_fails_when_a_weight_is_wrong(tmp_path):
    rlserve.compile(stored("8-64-64-4"), tmp_path, name="policy")
    before, mark, after = (tmp_path / "policy.c").read_text().rpartition("bias[12] = {")
    (tmp_path / "policy.c").write_text(before + mark + re.sub(r"-?[\d.e-]+f", "9.f", after, count=1))
    (tmp_path / "main.c").write_text('#include "policy.c"\nint main(void) { return !policy_self_test(); }')
    run("gcc", "main.c", cwd=tmp_path)
    assert run(tmp_path / "a.out") == ""


HOSTILE = [
    "*/ #error \n#error \\",
    '"); ??/',
    "\u2028#error é\r",
    "int",
    "9",
    "",
    "Length",
    "a b",
    "a-b",
    "$name",
    "%n",
]


@pytest.mark.parametrize("first", range(0, len(HOSTILE), 3))
def test_text_from_the_file_stays_text(tmp_path, first):
    texts = (HOSTILE * 2)[first:]

    def rename(manifest):
        manifest["id"] = texts[0] + texts[1]
        manifest["observations"][0] |= {"name": f"{texts[0]}.", "labels": texts[:3], "units": texts[1:4]}
        manifest["actions"][0]["labels"] = texts[:5]

    path = edited(stored("recurrent"), tmp_path / "hostile.onnx", manifest=rename)
    library = rlserve.compile(path, tmp_path, name="policy", target="library").files[-1]
    rlserve.compile(path, tmp_path, name="policy")
    (tmp_path / "main.c").write_text(
        '#include "policy.h"\n#include <stdio.h>\n'
        'int main(void) { for (const char *c = POLICY_POLICY_ID; *c; c++) printf("%02x", *c & 255); return 0; }\n'
    )
    run("gcc", "-std=c99", *STRICT, "main.c", "policy.c", cwd=tmp_path)
    assert bytes.fromhex(run(tmp_path / "a.out")).decode() == texts[0] + texts[1]
    (tmp_path / "Main.cs").write_text("class Program { static void Main() { Policy.SelfTest(); } }")
    assert toolchains.on_mono(tmp_path, library.parent) == ""


def test_a_square_root_without_an_instruction_is_rounded_as_one_with(tmp_path):
    onnx.save(graph("g (float[B, 4096] x) => (float[B, 4096] y) { a = Abs(x) y = Sqrt(a) }"), tmp_path / "root.onnx")
    rlserve.adopt(
        tmp_path / "root.onnx", path := tmp_path / "policy.onnx", {"actions": [{"distribution": "deterministic"}]}
    )
    policy = InC(path, tmp_path, ["gcc", "-O1", "-DRLSERVE_NO_VECTORS"])
    x = np.random.default_rng(0).integers(0x7F800000, size=(200, 4096), dtype=np.uint32).view(np.float32)
    step = {"obs": {policy.Obs.names[0]: x}, "mask": {}, "reset": []}
    (root,) = policy.play(policy.agents(0, range(200)), [step])[0]["action"].values()
    assert root.tobytes() == np.sqrt(x).tobytes()


def test_a_clang_that_cannot_undo_fast_math_keeps_the_bits_or_refuses(tmp_path):
    need_programs("clang", "aarch64-linux-gnu-gcc", "qemu-aarch64")
    rlserve.compile(stored("tanh_gru"), tmp_path, name="policy")
    (tmp_path / "main.c").write_text('#include "policy.c"\nint main(void) { return policy_self_test(); }')
    command = ["clang", "--target=aarch64-linux-gnu", "-static", "-O2", "-ffast-math", "main.c"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "-fno-fast-math" in built.stderr if built.returncode else run("qemu-aarch64", tmp_path / "a.out") == ""
