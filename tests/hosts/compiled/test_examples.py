"""The manual's examples of compiled policies, built as a reader would build them."""

import re
import shutil
import sys
from pathlib import Path

import rlserve
from tests.hosts.build import blocks, run
from tests.hosts.compiled import toolchains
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
    (tmp_path / "arm.toml").write_text(blocks("guides/robot.md", "toml")[0])
    run(sys.executable, ROOT / "examples/arm/write_actor.py", cwd=tmp_path)
    rlserve.adopt(tmp_path / "actor.onnx", tmp_path / "arm.onnx", tmp_path / "arm.toml")
    (tmp_path / "loop.c").write_text(blocks("guides/robot.md", "c")[0])
    stand_in = Path(__file__).with_name("stand_ins") / "controller.cpp"
    (tmp_path / "update.inc").write_text(blocks("guides/robot.md", "cpp")[0])
    shutil.copy(stand_in, tmp_path / "arm_controller.cpp")
    head = "cmake_minimum_required(VERSION 3.20)\nproject(arm CXX)\nadd_executable(arm_controller arm_controller.cpp)\n"
    build_with_cmake(tmp_path, head + blocks("guides/robot.md", "cmake")[0])
    rlserve.compile(tmp_path / "arm.onnx", tmp_path)
    run("gcc", "-Wall", "-Werror", "loop.c", "arm.c", cwd=tmp_path)
    assert run(tmp_path / "a.out") == run(tmp_path / "build/arm_controller") == "1.00 2.40\n"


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
