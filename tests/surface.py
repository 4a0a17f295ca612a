"""Lists all that users may rely on, a line for each thing. `python -m tests.surface` writes surface.txt."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
from pathlib import Path
from unittest import mock

import gymnasium as gym
import typer
from starlette.testclient import TestClient

import rlserve
import rlserve.environments
from rlserve import cli
from rlserve.serving import app as serving
from rlserve.serving.openapi import FIELDS
from rlserve.serving.reload import Watcher
from rlserve.serving.settings import Settings
from rlserve_runtime.compatibility.rules import Rule
from tests.support.cli import ROOT

LISTING = Path(__file__).with_suffix(".txt")
SAMPLES = ROOT / "tests/frozen/0.1.0"
POLICY = SAMPLES / "policy.onnx"
MADE_FOR_USERS = {"Adoption", "Agent", "Decision", "Finding", "Group", "Policy", "Report"}
"""Users get these from a call, so their constructors are not public."""
PROTOCOLS = {"__bool__", "__contains__", "__copy__", "__deepcopy__", "__fspath__", "__len__", "__str__"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def python():
    """Attributes are read from live objects too, so that one set without an underscore shows."""
    policy = rlserve.load(POLICY)
    agent = policy.agent()
    live = [policy, agent, policy.group(1), agent.act([0] * 4), rlserve.Predictor(policy), rlserve.InputError("")]
    live.append(rlserve.Checkpoint(trainer="mine"))
    attributes = {type(each): getattr(each, "__dict__", {}) for each in live}
    yield "rlserve.__version__"
    for name in rlserve.__all__:
        value = getattr(rlserve, name)
        if not inspect.isclass(value):
            yield f"rlserve.{name}{signature(value)}"
            continue
        bases = ", ".join(base.__name__ for base in value.__bases__ if base is not object)
        yield f"class rlserve.{name}" + (f" extends {bases}" if bases else "")
        if name not in MADE_FOR_USERS and "__init__" in vars(value):
            yield f"rlserve.{name}{signature(value.__init__)}"
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for key in sorted({*vars(value), *fields, *attributes.get(value, ())}):
            if key in PROTOCOLS or not key.startswith("_"):
                member = vars(value).get(key)
                yield f"rlserve.{name}.{key}" + (signature(member) if inspect.isfunction(member) else "")


def commands():
    root = typer.main.get_command(cli.app)
    for name, command in {"": root, **dict(sorted(root.commands.items()))}.items():
        arguments = [
            each.metavar + "..." * (each.nargs < 0) for each in command.params if each.param_type_name == "argument"
        ]
        yield " ".join(["rlserve", *name.split(), *arguments])
        for option in (each for each in command.params if each.param_type_name == "option"):
            words = [f"rlserve {name}".strip(), *option.opts, *option.secondary_opts]
            if not option.is_flag:
                words.append(option.metavar or "|".join(option.type_descriptor.choices))
                words += [f"= {option.default}"] * (option.default is not None)
            yield " ".join(words + ["(repeats)"] * option.multiple + ["(required)"] * option.required)


def json_output():
    log, rewards, bandit = (SAMPLES / "logs" / name for name in ("bandit.jsonl", "rewards.csv", "bandit.onnx"))
    for title, arguments in {
        "bench --json": [POLICY, "--batch", 1, "--seconds", 0],
        "check --format json": [POLICY, "--waive", "EXTRA_REMOVED=To have a finding."],
        "devices --json": [],
        "eval --json": [POLICY, "--episodes", 1],
        "eval --json --logs": [log, "--rewards", rewards, bandit, "--epsilon", 0.5],
        "replay --json": [bandit, log],
    }.items():
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            cli.main([*title.split(), *map(str, arguments)])
        yield from (f"rlserve {title}: {key}" for key in sorted(keys(json.loads(out.getvalue()))))


def keys(value, path=""):
    if isinstance(value, dict) and value:
        return {key for name, each in value.items() for key in keys(each, f"{path}.{name}".lstrip("."))}
    return keys(value[0], f"{path}[]") if isinstance(value, list) and value and type(value[0]) is dict else {path}


def http():
    settings = Settings(name="policy")
    with mock.patch.object(serving, "Starlette", wraps=serving.Starlette) as router:
        client = TestClient(serving.make_app(Watcher(POLICY, settings), settings))
    for route in sorted(router.call_args.kwargs["routes"], key=lambda route: route.path):
        yield f"{' '.join(sorted(route.methods - {'HEAD'}))} {route.path}"
    yield from (f"/act takes {name}" for name in FIELDS)
    yield from (f"/act gives {name}" for name in client.post("/act", json={"obs": [0] * 4, "extras": ["value"]}).json())
    metrics = re.findall(r"^# TYPE (rlserve_.*)", client.get("/metrics").text, re.MULTILINE)
    yield from (f"/metrics has {each}" for each in sorted(metrics))


def names():
    yield from (f"environment {id}" for id in sorted(gym.registry) if id.startswith("rlserve/"))
    yield from (f"rule {name}" for name in sorted(Rule.__members__))


def listing():
    parts = {"Python": python, "Commands": commands, "JSON output": json_output, "HTTP": http, "Names": names}
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines()) for title, lines in parts.items())


if __name__ == "__main__":
    LISTING.write_text(listing(), encoding="utf-8")
