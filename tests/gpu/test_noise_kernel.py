"""The noise kernel is valid PTX, and its instructions, interpreted here, give the host's noise."""

import operator
import re
import struct
import subprocess

import numpy as np
import pytest

from rlserve_runtime.format import noise
from tests.support.cli import ROOT
from tests.support.needs import need

KERNEL = ROOT / "runtime/rlserve_runtime/engines/gpu/providers/noise.ptx"
ARITHMETIC = {
    "add": operator.add, "mul": operator.mul, "div": operator.floordiv, "rem": operator.mod, "shr": operator.rshift,
    "xor": operator.xor, "setp": operator.ge, "mad": lambda a, b, c: a * b + c, "mov": int, "cvt": int,
}  # fmt: skip


def run_thread(registers, memory):
    body = re.sub(r"//.*", "", KERNEL.read_text()).partition("{")[2]

    def value(operand):
        if operand.startswith("0f"):
            return struct.unpack(">f", bytes.fromhex(operand[2:]))[0]
        return int(operand, 0) if operand[0].isdigit() else registers[operand]

    for instruction, *operands in (re.split(r"[\s,]+", line.strip()) for line in body.split(";")):
        op, kind = instruction.split(".")[0], instruction.split(".")[-1]
        if op == "ret" or (op.startswith("@") and registers[op[1:]]):
            return
        if op in ("ld", "st"):
            place = sum(map(value, operands[op == "ld"].strip("[]").split("+")))
            if op == "st":
                memory[place] = registers[operands[1]]
            else:
                registers[operands[0]] = place if ".param" in instruction else memory[place]
        elif op and not op.startswith("@"):
            result = ARITHMETIC[op](*map(value, operands[1:]))
            registers[operands[0]] = float(np.float32(result)) if kind == "f32" else result % 2 ** int(kind[1:])


def test_the_kernel_computes_the_hosts_noise():
    keys, t = noise.agent_keys(7, [0, 3, "player-1"]), np.array([0, 1000, 2**53 - 1])
    memory = {8 * i: int(word) for i, word in enumerate(np.stack([keys, t.view(np.uint64)], axis=1).flat)}
    for i in range(16):
        thread = {"%ctaid.x": i // 4, "%ntid.x": 4, "%tid.x": i % 4}
        run_thread({"rows": 0, "out": 1000, "total": 15, "columns": 5, **thread}, memory)
    assert [memory.get(1000 + 4 * i) for i in range(16)] == [*noise.uniforms(keys, t, 5).ravel().tolist(), None]


@pytest.mark.parametrize("card", ["sm_75", "sm_90", "sm_120"])
def test_nvidias_assembler_takes_the_kernel(card, tmp_path):
    ptxas = next(ROOT.glob("build/cuda-venv/lib/*/site-packages/nvidia/*/bin/ptxas"), None)
    need(ptxas, "Run .ci/gpu-tools, which installs NVIDIA's assembler.")
    result = subprocess.run([ptxas, f"-arch={card}", KERNEL, "-o", tmp_path / "noise.cubin"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
