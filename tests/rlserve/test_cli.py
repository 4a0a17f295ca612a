import json
import os
import re
import shlex
import signal
from importlib import resources, util

import gymnasium as gym
import numpy as np
import pytest
import typer
from PIL import Image

import rlserve
from rlserve.cli import app
from rlserve.training.config import build_config, config_class
from rlserve_runtime.support.config_files import read_document
from tests.support.cli import python
from tests.support.editing import edited

ROOT = typer.main.get_command(app)
TINY = ["--steps", 64, "--set", "envs=2", "--set", "rollout_steps=16", "--set", "jit=False", "--set", "eval_freq=0"]


def test_settings_layer_as_defaults_preset_file_set_and_flags(cli, tmp_path):
    (tmp_path / "my.toml").write_text("epochs = 2\nseed = 1\nhidden = 4\nclip = 0.1\nmemory_size = 1e1")
    settings = [
        "--config",
        tmp_path / "my.toml",
        "--set",
        "clip=0.3",
        "--set",
        "memory=GRU",
        "--set",
        "seed=2",
        "--seed",
        3,
    ]

    result = cli("train", "ppo", "--env", "CartPole-v1", "--dir", tmp_path, *TINY, *settings)

    assert (result.status, result.out) == (0, f"{tmp_path}/models/ppo is at step 64.\n")
    config = json.loads((tmp_path / "models/ppo/config.json").read_text())
    keys = ["value_weight", "clip_schedule", "epochs", "hidden", "memory_size", "clip", "memory", "seed"]
    assert [config[key] for key in keys] == [0.5, "linear", 2, [4], 10, 0.3, "gru", 3]
    assert "taken all its steps" in cli("train", "ppo", "--resume", "--dir", tmp_path).err


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "dqn", "bandit"])
def test_every_preset_is_a_valid_config_for_a_known_environment(algorithm):
    import rlserve.environments  # noqa: F401

    for env, settings in read_document(
        resources.files("rlserve.training") / f"presets/{algorithm}.toml", "preset"
    ).items():
        assert env in gym.registry
        assert build_config(config_class(algorithm), settings) != config_class(algorithm)()


def test_export_takes_a_run_its_best_or_any_file_of_a_checkpoint(cli, cartpole_run, tmp_path):
    best = int(next((cartpole_run / "best").glob("*.index")).stem[5:])
    for source, flags, step in [
        ("", [], 24_064),
        ("", ["--best"], best),
        ("ckpt-16128.index", ["--format=savedmodel"], 16_128),
    ]:
        result = cli("export", cartpole_run / source, "-o", tmp_path / f"p{len(source)}", *flags)
        assert (result.status, result.out.endswith(f"from step {step:,}.\n")) == (0, True)


def test_inspect_shows_what_each_tensor_means(cli, cartpole):
    text = re.sub(" +", " ", cli("inspect", cartpole).out)
    for expected in [
        "model format 1",
        f"trainer rlserve {rlserve.__version__}",
        "0.02 s (50 Hz)",
        "in obs__obs float32 [B, 4]",
        "[2] theta (rad) from -0.4189 to 0.4189",
        "1 allowed, 0 forbidden; optional",
        "1 = right",
    ]:
        assert expected in text
    assert json.loads(cli("inspect", cartpole, "--json").out) == rlserve.load(cartpole).manifest


def test_inspect_gives_no_number_for_an_unknown_trainer_version(cli, cartpole, tmp_path):
    path = edited(cartpole, tmp_path / "p", manifest=lambda m: m.update(trainer_version="0.0.0"))
    assert re.search(r"trainer +rlserve\n", cli("inspect", path).out)


def test_a_files_text_cannot_drive_the_terminal(cli, cartpole, tmp_path):
    path = edited(cartpole, tmp_path / "p", manifest=lambda m: m["actions"][0].update(labels=["\x1b[2J", "a\nb"]))
    assert r"0 = \x1b[2J" in cli("inspect", path).out
    assert r"1 = a\nb" in cli("inspect", path).out


def test_a_console_that_lacks_a_labels_letters_still_gets_the_table(cartpole, tmp_path):
    path = edited(cartpole, tmp_path / "p", manifest=lambda m: m["actions"][0].update(labels=["\u03b8", "b"]))
    text = python(
        "from rlserve.cli import main; main()", "inspect", path, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert r"0 = \u03b8" in text


def test_eval_reports_what_a_plain_loop_gets(cli, cartpole):
    result = json.loads(cli("eval", cartpole, "--episodes", 3, "--seed", 5, "--json").out)
    env, returns = gym.make("CartPole-v1"), []
    for episode in range(3):
        agent, (obs, _), total, done = (
            rlserve.load(cartpole).agent(5, id=episode),
            env.reset(seed=5 + episode),
            0,
            False,
        )
        while not done:
            obs, reward, *ends, _ = env.step(agent.act(obs).action)
            total, done = total + reward, any(ends)
        returns.append(total)
    assert result["returns"] == returns
    assert (result["mean_return"], result["std_return"]) == pytest.approx((np.mean(returns), np.std(returns)))


def test_eval_records_a_gif_and_says_when_it_cuts_an_episode_off(cli, cartpole, tmp_path):
    result = cli("eval", cartpole, "--episodes", 2, "--max-steps", 30, "--video", tmp_path / "pole.gif")
    assert "warning: 2 episodes were cut off" in result.err
    with Image.open(tmp_path / "pole.gif") as gif:
        assert gif.size == (600, 400)
        assert 10 < gif.n_frames <= 30


def test_eval_never_imports_a_module_that_a_file_names(cli, cartpole, tmp_path):
    path = edited(cartpole, tmp_path / "p", manifest=lambda m: m["source"].update(env="this:CartPole-v1"))
    result = cli("eval", path)
    assert (result.status, result.out) == (2, "")
    assert "imports a module" in result.err


def test_bench_times_each_batch_size(cli, exported):
    report = json.loads(cli("bench", exported("recurrent"), "--batch", 1, "--batch", 7, "--seconds", 0, "--json").out)
    assert [(each["batch"], each["calls"]) for each in report["results"]] == [(1, 10), (7, 10)]
    assert all(0 < each["p50_us"] <= each["p99_us"] for each in report["results"])
    assert "decisions/s" in cli("bench", exported("ten_classes"), "--seconds", 0).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train pop --env CartPole-v1", "Choose from: 'ppo', 'dqn', 'bandit'|Did you mean 'ppo'"),
        ("train ppo", "No environment was named"),
        ("train ppo --env nowhere:Thing-v0", "No module named 'nowhere'"),
        ("train ppo --env CartPole-v1 --set hiden=4", "Did you mean 'hidden'"),
        ("train ppo --env CartPole-v1 --set gamma=2", "gamma is 2, but must be at least 0 and at most 1"),
        ("train ppo --env CartPole-v1 --set gamma", "KEY=VALUE"),
        ("train ppo --env CartPole-v1 --steps 0", "steps is 0"),
        ("train ppo --env CartPole-v1 --config none.toml", "Cannot read the config"),
        ("export nothing -o p.onnx", "not a training run"),
        ("inspect nothing.onnx", "Cannot read nothing.onnx"),
        ("eval POLICY --env Acrobot-v1", "does not fit"),
        ("eval POLICY --video a.mp4", "writes a GIF"),
        ("eval POLICY --env rlserve/LinearBandit-v0 --video a.gif", "cannot draw itself"),
        ("bench POLICY --device cuda", "not available"),
    ],
)
def test_a_mistake_is_one_line_with_status_2(cli, cartpole, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments.replace("POLICY", str(cartpole)).split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert re.search(message, result.err)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("arguments", "extra"), [("train ppo --env CartPole-v1", "train"), ("eval p.onnx", "gym")])
def test_a_missing_extra_is_named(cli, monkeypatch, arguments, extra):
    monkeypatch.setattr(util, "find_spec", lambda name: None)
    assert f"Install rlserve's [{extra}] extra" in cli(*arguments.split()).err


@pytest.mark.parametrize("name", ["", *ROOT.commands])
def test_help_has_examples_that_parse_and_explains_every_flag(cli, name):
    result = cli(*name.split(), "-h")
    examples = re.findall(r"^    rlserve (.*?)(?: > \S+)?$", result.out.partition("Example:")[2], re.MULTILINE)
    assert (result.status, bool(examples), result.out) == (0, True, cli(*name.split(), "--help").out)
    for command, *arguments in map(shlex.split, examples):
        assert command == name or not name
        ROOT.commands[command].make_context(command, arguments)  # It parses, and runs nothing.
    assert [each.name for each in ROOT.commands.get(name, ROOT).params if not each.help] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("chek", "Did you mean 'check'"),
        ("check", "Missing argument"),
        ("bench p --batch 0", "--batch"),
        ("adopt p", "-o"),
    ],
)
def test_a_usage_error_is_plain_text_with_status_2(cli, arguments, message):
    result = cli(*arguments.split())
    assert (result.status, result.out, message in result.err.partition("\nError: ")[2]) == (2, "", True)


def test_ctrl_c_is_status_130(cli, monkeypatch):
    monkeypatch.setattr("rlserve.cli.inspect.read_policy_file", lambda _: signal.raise_signal(signal.SIGINT))
    assert cli("inspect", "p.onnx").status == 130


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("train ", ["ppo", "sac", "dqn", "bandit"]),
        ("train ppo --set ep", ["epochs="]),
        ("train bandit --set ep", ["epsilon="]),
        ("train ppo --set memory=", ["memory=none", "memory=lstm", "memory=gru"]),
        ("train ppo --env rlserve/M", ["rlserve/Maze-v0"]),
        ("check p.onnx --waive GA", ["GAINS_CHANGED="]),
        ("bench p.onnx --device c", ["cpu", "cuda"]),
    ],
)
def test_the_shell_completes_values(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_RLSERVE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"rlserve {typed}")
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ") + 1))
    assert cli().out.split() == offered


def test_help_and_the_file_commands_import_neither_tensorflow_nor_onnx(cartpole):
    code = """
import contextlib, sys
from rlserve.cli import main
for arguments in (["--help"], ["train", "--help"], ["inspect", sys.argv[1]], ["check", sys.argv[1]]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print(sorted({"tensorflow", "onnx", "gymnasium"} & set(sys.modules)))
"""
    assert python(code, cartpole).endswith("[]\n")
