"""The manual's examples of compiled policies, built as a reader would build them."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np

import rlserve
from tests.hosts.build import blocks, run
from tests.hosts.compiled import toolchains
from tests.support import robots
from tests.support.cli import ROOT
from tests.support.needs import need_programs

RLSERVE = Path(sys.executable).with_name("rlserve")
CARTPOLE = ROOT / "examples/cartpole/cartpole.onnx"


def build_with_cmake(folder, lists):
    need_programs("cmake")
    shutil.copy(ROOT / "runtime/cpp/cmake/rlserveCompile.cmake", folder)
    (folder / "CMakeLists.txt").write_text(lists)
    run("cmake", "-B", "build", f"-DRLSERVE_EXECUTABLE={RLSERVE}", cwd=folder)
    run("cmake", "--build", "build", cwd=folder)


def test_the_c_example_builds_with_cmake_and_follows_the_policy(tmp_path):
    (folder := tmp_path / "my game").mkdir()
    shutil.copy(CARTPOLE, folder)
    (folder / "main.c").write_text(blocks("compile.md", "c")[0])
    build_with_cmake(folder, blocks("compile.md", "cmake")[0])
    decision = rlserve.load(CARTPOLE).agent(7).act([0, 0, 0.05, 0])
    assert run(folder / "build/app") == f"{['left', 'right'][decision.action]} {decision.log_prob:.3f}\n"

    shutil.copy(toolchains.BOARD / "pole.onnx", folder / "cartpole.onnx")
    run("cmake", "--build", "build", cwd=folder)
    assert "float state[" in (folder / "build/cartpole_policy/cartpole.h").read_text()


def test_the_robot_guides_loop_and_its_controller(tmp_path):
    path, stand_ins = shutil.copy(robots.adopted("lab"), tmp_path / "walk.onnx"), Path(__file__).with_name("stand_ins")
    (tmp_path / "loop.c").write_text(blocks("guides/robot.md", "c")[0])
    (tmp_path / "update.inc").write_text(blocks("guides/robot.md", "cpp")[0])
    shutil.copy(stand_ins / "controller.cpp", tmp_path)
    head = "cmake_minimum_required(VERSION 3.20)\nproject(walk CXX)\nadd_executable(walk_controller controller.cpp)\n"
    build_with_cmake(tmp_path, head + blocks("guides/robot.md", "cmake")[0])
    rlserve.compile(path, tmp_path)
    run("gcc", "-Wall", "-Werror", "-I.", "loop.c", "walk.c", stand_ins / "robot.c", cwd=tmp_path)

    readings = {"base_quat": [1, 0, 0, 0], "base_ang_vel": [0] * 3, "command": [0.5, 0, 0], "joint_vel": [0] * 29}
    agent = rlserve.load(path).agent()
    *_, expected = (agent.act(readings | {"joint_pos": 0.3 * np.eye(29)[3]}).action for _ in range(10))
    for program in ("a.out", "build/walk_controller"):
        np.testing.assert_allclose(np.array(run(tmp_path / program).split(), float), expected, atol=1e-5)


def test_the_csharp_of_the_manual_and_the_game_guide(tmp_path):
    library = rlserve.compile(CARTPOLE, tmp_path, target="library").files[-1]
    for number, code in enumerate(blocks("guides/game.md", "csharp")):
        (tmp_path / f"Script{number}.cs").write_text(code)
    (tmp_path / "Main.cs").write_text(blocks("compile.md", "csharp")[0])
    shutil.copy(Path(__file__).with_name("stand_ins") / "Engines.cs", tmp_path)
    assert re.fullmatch(r"(Left|Right)\n", toolchains.on_dotnet(tmp_path, library.parent))


def test_the_microcontroller_balances_its_pole(tmp_path):
    need_programs("arm-none-eabi-gcc", "qemu-system-arm")
    folder = shutil.copytree(toolchains.BOARD, tmp_path / "example", ignore=shutil.ignore_patterns("build"))
    assert "The pole is up after 500 steps" in run("sh", "-c", f"make RLSERVE={RLSERVE} 2>&1", cwd=folder, input="")
