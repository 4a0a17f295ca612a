"""Each package works from a folder outside the checkout, with the manual's examples."""

import gzip
import json
import re
import shutil

from rlserve_runtime.format.versions import RELEASE
from tests.hosts.build import JS, blocks, build_against_the_installed_package, run
from tests.support.cli import ROOT
from tests.support.policies import stored

POLICY = ROOT / "examples/cartpole/cartpole.onnx"


def test_the_npm_tarball_runs_and_type_checks_the_manuals_examples(node, cli, tmp_path):
    run("npm", "pack", "--pack-destination", tmp_path, cwd=JS)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    run("npm", "install", "--prefer-offline", f"./rlserve-{RELEASE}.tgz", cwd=tmp_path)
    cli("compile", POLICY, "--target=wasm", "-o", tmp_path)
    (tmp_path / "contract.json").write_text(cli("inspect", POLICY, "--contract").out)
    (tmp_path / "example.js").write_text("".join(blocks("javascript.md", "js")))
    assert re.fullmatch(r"[01] -?[\d.e-]+\n.*allows nothing.*\n", run("node", "example.js", cwd=tmp_path))

    (tmp_path / "typed.ts").write_text(
        "".join(blocks("javascript.md", "ts")) + "// @ts-expect-error\nagent.act('text');"
    )
    (tmp_path / "tsconfig.json").write_text(json.dumps({"compilerOptions": {"strict": True, "module": "nodenext"}}))
    run(JS / "node_modules/.bin/tsc", "--noEmit", cwd=tmp_path)


def test_a_bundle_with_the_small_policy_has_no_onnxruntime_and_is_under_60_kb(node, cli, tmp_path):
    cli("compile", stored("8-64-64-4"), "--target=wasm", "--name=small", "-o", tmp_path)
    bundle = run(JS / "node_modules/.bin/esbuild", JS / "dist/compiled.js", "--bundle", "--minify", "--format=esm")
    assert "InferenceSession" not in bundle
    assert len(gzip.compress(bundle.encode())) + len(gzip.compress((tmp_path / "small.wasm").read_bytes())) < 60_000


def test_the_cmake_package_builds_the_control_loop_and_the_manuals_example(cmake, tmp_path):
    source = shutil.copytree(ROOT / "runtime/cpp/example", tmp_path / "source")
    (source / "main.cpp").write_text(blocks("cpp.md", "cpp")[0])
    with (source / "CMakeLists.txt").open("a") as lists:
        lists.write("add_executable(app main.cpp)\n" + blocks("cpp.md", "cmake")[0])
    built = build_against_the_installed_package(source, tmp_path)
    assert run(built / "control_loop", POLICY, 100).startswith("The pole is up after 100 steps.")
    assert re.fullmatch(r"[01] -?[\d.e-]+\n", run(built / "app", cwd=POLICY.parent))


def test_the_packages_carry_the_release():
    assert json.loads((JS / "package.json").read_text())["version"] == RELEASE
    assert f"project(rlserve VERSION {RELEASE} " in (ROOT / "runtime/cpp/CMakeLists.txt").read_text()
