"""Runs every example in the README and the manual, and holds their tables to the code."""

import contextlib
import dataclasses
import itertools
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
from rlserve.cli import app
from rlserve.training.config import PPOConfig, build_config, config_class
from tests.support.cli import ROOT
from tests.support.editing import edited
from tests.support.needs import need
from tests.support.originals import shared
from tests.support.server import served, until

FROM_A_CLONE = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
"""These take nothing as given, except that the robot guide has a published policy."""
PAGES = [*FROM_A_CLONE, *sorted((ROOT / "docs").glob("*.md"))]
ADOPTION_PAGES = sorted((ROOT / "docs/adopt").glob("*.md"))


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def given_files(tmp_path_factory, cartpole, cartpole_run, recurrent_cartpole):
    """What the reference's examples take as given."""
    folder = tmp_path_factory.mktemp("given")
    shutil.copytree(cartpole_run, folder / "models/ppo")
    for name in ("cartpole.onnx", "previous.onnx"):
        shutil.copy(cartpole, folder / name)
    shutil.copy(recurrent_cartpole, folder / "memory.onnx")
    edited(recurrent_cartpole, folder / "memory-next.onnx", manifest=lambda manifest: manifest.update(id="next"))
    return folder


def run_line(line, cli, status):
    """Runs a line of shell in this process. Returns what it showed."""
    command, _, target = line.partition(" > ")
    program, *arguments = shlex.split(command, comments=True)
    if program != "rlserve":
        {"cp": shutil.copy, "mv": os.replace, "python": runpy.run_path}[program](*arguments)
        return ""
    result = cli(*arguments)
    assert result.status == status, result
    if target:
        Path(target.split()[0]).write_text(result.out)
    return "" if target else result.out


def without_measurements(text):
    return re.sub(r"\d\.\d\d (m|rad)", "N", " ".join(text.split()))


def with_examples(pages):
    """Those that train or simulate are slow."""
    for page in pages:
        code = "".join(text for language, text in blocks(page) if language in ("sh", "python"))
        if code:
            yield pytest.param(
                page, id=page.name, marks=[pytest.mark.slow] * bool(re.search("rlserve train|--robot", code))
            )


@pytest.mark.parametrize("page", list(with_examples(PAGES)))
def test_examples_run(page, cli, tmp_path, monkeypatch, request):
    if page not in FROM_A_CLONE:
        shutil.copytree(request.getfixturevalue("given_files"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for name in ("unitree_rl_lab_g1", "models/g1_29dof.xml") if page.name == "robot.md" else ():
        Path(Path(name).name).symlink_to(shared(f"../robots/{name}"))
    namespace, server, shown = {}, None, ""
    for (language, code), (_, following) in itertools.pairwise([*blocks(page), ("", "")]):
        if language == "console" and code.startswith("$ rlserve serve"):
            words = shlex.split(code.splitlines()[0])[3:]
            request.addfinalizer((stack := contextlib.ExitStack()).close)
            server = stack.enter_context(
                served(*(tmp_path / w if w.endswith((".onnx", ".jsonl")) else w for w in words))
            )
        elif language == "console" and page.name == "robot.md":  # An excerpt, whose measurements vary by machine.
            for line in code.splitlines():
                assert without_measurements(line) in without_measurements(shown)
        elif language == "python":
            code = code.replace("http://127.0.0.1:8000", server.url) if server else code
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "sh":
            shown = "".join(run_line(line, cli, int(following.startswith("FAIL"))) for line in code.splitlines())
        elif language == "text" and page.parent.name == "guides":
            assert shown == code
        elif language == "toml" and (named := re.match(r"# (\S+\.toml)", code)):
            Path(named[1]).write_text(code)
        elif language == "toml" and page.name == "training.md":
            assert build_config(PPOConfig, tomllib.loads(code)) != PPOConfig()
        elif language == "toml" and page.name == "check.md":
            assert rlserve.check("cartpole.onnx", tomllib.loads(code)).ok
    if page.name == "backend.md":  # It ends by replacing the policy.
        until(lambda: server.act(obs={"country": "DE", "basket": 1})["policy_id"] != namespace["reply"]["policy_id"])


def test_every_page_can_be_reached_from_the_readme_and_every_command_is_listed():
    pages = set(PAGES + ADOPTION_PAGES) - {ROOT / "README.md"}
    for index in (ROOT / "README.md", ROOT / "docs/adopt/index.md"):
        pages -= {index.parent / target for target in re.findall(r"\]\(([^)#]+)", text_of(index))}
    assert pages == set()
    assert set(re.findall(r"^\| \[`(\w+)`", text_of("docs/commands.md"), re.MULTILINE)) == {
        each.name for each in app.registered_commands
    }


@pytest.mark.parametrize("page", PAGES + ADOPTION_PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]+))?\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall("^#+ (.*)", text_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_recipes_name_files_that_exist():
    files = [
        path.as_posix()
        for folder in ("rlserve", "exporters", "runtime", "tests")
        for path in (ROOT / folder).rglob("*.*")
    ]
    named = re.findall(r"`([a-z_/0-9]+\.(?:py|ts|h))`", text_of("docs/architecture.md"))
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "dqn", "bandit"])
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
    source = "".join(path.read_text() for path in (ROOT / "rlserve/training").rglob("*.py"))
    tags = set(re.findall(r'"([A-Z][a-z]+/(?:[A-Z][\w ]+|{name}))"', source))
    tags = {tag.replace("{name}", "NAME") for tag in tags}
    assert tags == set(re.findall(r"^\| `(.+?)`", text_of("docs/statistics.md"), re.MULTILINE))


def test_the_rules_page_is_current():
    assert text_of("docs/rules.md") == runpy.run_path(str(ROOT / "docs/make_rules.py"))["page"]()


def test_the_pre_commit_hook_runs_a_check_that_can_fail(cli, cartpole, tmp_path):
    hook = dict(re.findall(r"^[- ] (\w+): (.*)", text_of(".pre-commit-hooks.yaml"), re.MULTILINE))
    (tmp_path / "bad.onnx").touch()
    assert f"id: {hook['id']}" in text_of("docs/guides/ci.md")
    assert re.search(hook["files"], cartpole.name)
    assert [cli(*hook["entry"].split()[1:], path).status for path in (cartpole, tmp_path / "bad.onnx")] == [0, 1]


def test_the_github_workflow_passes_actionlint():
    need(shutil.which("actionlint"), "Install actionlint to check the workflow.")
    result = subprocess.run(["actionlint", ROOT / "examples/github-actions.yml"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
