"""Runs every example in the README and the manual, and holds their tables to the code."""

import dataclasses
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

import rlserve
from rlserve.training.config import PPOConfig, build_config, config_class
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.spec import read_spec
from tests.support.cli import ROOT
from tests.support.editing import edited
from tests.support.training import TINY

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def given_files(tmp_path_factory, cartpole, cartpole_run):
    """What the manual's examples take as given."""
    folder = tmp_path_factory.mktemp("given")
    shutil.copytree(cartpole_run, folder / "models/ppo")
    for name in ("cartpole.onnx", "previous.onnx"):
        shutil.copy(cartpole, folder / name)
    for seed, name in enumerate(["memory", "memory-next"]):
        run = rlserve.train("ppo", "CartPole-v1", dir=folder, run_id=name, memory="gru", seed=seed, **TINY)
        rlserve.export(run, folder / f"{name}.onnx")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if {"sh", "python"} & dict(blocks(p)).keys()], ids=lambda p: p.name)
def test_examples_run(page, given_files, cli, tmp_path, monkeypatch):
    if page.name != "README.md":
        shutil.copytree(given_files, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "toml" and page.name == "training.md":
            assert build_config(PPOConfig, tomllib.loads(code)) != PPOConfig()
        elif language == "toml" and page.name == "check.md":
            assert rlserve.check("cartpole.onnx", tomllib.loads(code)).ok
        elif language == "toml":
            assert read_spec(tomllib.loads(code)).actions
            rlserve.export(lambda inputs: {"actions": inputs["obs"][:, 30:42]}, "robot.onnx", tomllib.loads(code))
        for line in code.splitlines() if language == "sh" else ():
            command, _, target = line.partition(" > ")
            result = cli(*shlex.split(command, comments=True)[1:])
            assert result.status == 0, result.err
            if target:
                Path(target.split()[0]).write_text(result.out)


def test_the_failure_shown_is_what_check_prints(cli, cartpole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("contract.json").write_text(cli("inspect", cartpole, "--contract").out)
    labels = ["x_dot", "x", "theta", "theta_dot"]
    edited(cartpole, tmp_path / "swapped.onnx", manifest=lambda m: m["observations"][0].update(labels=labels))
    assert cli("check", "swapped.onnx", "--against", "contract.json").out == dict(blocks("docs/check.md"))["text"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]+))?\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [title.lower().replace(" ", "-") for title in re.findall("^#+ (.*)", text_of(path), re.M)]


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "bandit"])
def test_every_setting_is_documented_with_its_default(algorithm):
    shown = {}
    for table in re.findall(r"^\| key .*?\n\n", text_of("docs/training.md"), re.MULTILINE | re.DOTALL):
        head, _, *rows = ([cell.strip() for cell in line.split("|")[1:]] for line in table.strip().splitlines())
        for row in rows if algorithm in head else ():
            shown |= dict.fromkeys(re.findall(r"`(\w+)`", row[0]), row[head.index(algorithm)])
    defaults = dataclasses.asdict(config_class(algorithm)())
    spelt = {k: "" if v in (None, (), {}) else v if isinstance(v, str) else json.dumps(v) for k, v in defaults.items()}
    assert shown == {key: value.removesuffix(".0") for key, value in spelt.items()}


def test_every_statistic_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "rlserve/training").glob("*.py"))
    tags = set(re.findall(r'"([A-Z][a-z]+/[A-Z][\w ]+)"', source))
    assert tags == set(re.findall(r"^\| `(.+?)`", text_of("docs/statistics.md"), re.MULTILINE))


def test_the_rules_page_is_current_and_every_rule_is_tested():
    assert text_of("docs/rules.md") == runpy.run_path(str(ROOT / "docs/make_rules.py"))["page"]()
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in Rule.__members__ if name not in tests] == []


def test_the_pre_commit_hook_runs_a_check_that_can_fail(cli, cartpole, tmp_path):
    hook = dict(re.findall(r"^[- ] (\w+): (.*)", text_of(".pre-commit-hooks.yaml"), re.MULTILINE))
    (tmp_path / "bad.onnx").touch()
    assert f"id: {hook['id']}" in text_of("docs/check.md")
    assert re.search(hook["files"], cartpole.name)
    assert [cli(*hook["entry"].split()[1:], path).status for path in (cartpole, tmp_path / "bad.onnx")] == [0, 1]


def test_the_github_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Install actionlint to check the workflow.")
    result = subprocess.run(["actionlint", ROOT / "examples/github-actions.yml"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
