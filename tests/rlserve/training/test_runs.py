import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest

import rlserve
from rlserve.training.checkpoints import run_folder, stored_run
from tests.support.cli import python
from tests.support.envs import Aim, Spoiled
from tests.support.training import TINY, curves, stored


def tiny(folder, env="CartPole-v1", **settings):
    return rlserve.train("ppo", env, dir=folder, **TINY | settings)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_checkpoint_holds_versions_config_spaces_normaliser_and_optimiser(cartpole_run):
    variables = stored(cartpole_run)
    versions = [variables[f"trainer_{part}_version"] for part in ("major", "minor", "patch")]
    assert ".".join(map(str, versions)) == rlserve.__version__
    assert (variables["model_format_version"], variables["model_format_version"].dtype) == (1, np.int32)
    assert b'"env": "CartPole-v1"' in variables["run"]
    assert b'"shape": [4]' in variables["run"]
    assert variables["weights/stats_obs__obs_count"] == variables["step"] == 24_064
    assert variables["optimizer/updates"] == 24_064 // 256 * 20
    assert variables["optimizer/second/actor_0_kernel"].all()


def test_the_normaliser_is_frozen_in_serving(cartpole):
    group, obs = rlserve.load(cartpole).group(1, extras="params__action"), [[0.1, 0, -0.05, 0.2]]
    first = group.act(obs).extras["params__action"]
    for _ in range(1000):
        group.act([[2, 2, 0.2, 2]])
    np.testing.assert_array_equal(group.act(obs).extras["params__action"], first)


def test_resume_goes_on_with_the_stored_settings_and_state(tmp_path):
    run = tiny(tmp_path, run_id="é run[1]", epochs=1, learning_rate=1e-6)
    plain = tmp_path / "plain"
    before = stored(shutil.copytree(run, plain))

    rlserve.train("ppo", dir=tmp_path, run_id="é run[1]", resume=True, steps=128)

    after = stored(shutil.copytree(run, plain, dirs_exist_ok=True))
    assert (after["step"], after["optimizer/updates"], after["weights/stats_obs__obs_count"]) == (128, 8, 128)
    np.testing.assert_allclose(after["weights/actor_0_kernel"], before["weights/actor_0_kernel"], atol=1e-4)
    assert rlserve.load(rlserve.export(run, tmp_path / "p.onnx")).manifest["source"]["step"] == 128


@pytest.mark.parametrize("algorithm", ["dqn", "bandit"])
def test_every_algorithm_resumes(tmp_path, algorithm):
    env = {"dqn": "CartPole-v1", "bandit": "rlserve/LinearBandit-v0"}[algorithm]
    rlserve.train(algorithm, env, dir=tmp_path, warmup_steps=16, updates=2, **TINY)
    variables = stored(rlserve.train(algorithm, dir=tmp_path, resume=True, steps=128))
    assert variables["optimizer/updates"] == 8 if algorithm == "dqn" else variables["gram"][:, -1, -1].sum() == 128


def test_an_existing_run_is_replaced_only_by_force_and_only_if_the_new_one_can_start(tmp_path):
    run = tiny(tmp_path, steps=128, eval_freq=64, eval_episodes=1)
    (run / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for settings, message in [
        ({}, "already exists.*--resume.*--force"),
        ({"force": True, "resume": True}, "only one"),
        ({"force": True, "learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"force": True, "env": "CartPol-v1"}, "Cannot make the environment"),
        ({"resume": True, "steps": 999, "hidden": [9]}, r"variable weights/actor_0_kernel is float32 \(4, 9\)"),
        ({"resume": True, "steps": 999, "env": "Acrobot-v1"}, "spaces, masks or wrappers are not those"),
        ({"resume": True, "steps": 999, "activation": "relu"}, "trained with activation = 'tanh'"),
        ({"force": True, "env": lambda: Spoiled(1, lambda obs, *rest: (obs[:3], *rest))}, r"trial step.* shape \(3,\)"),
        (
            {"force": True, "env": lambda: Spoiled(1, lambda *results: results[:4])},
            "must return .*terminated, truncated",
        ),
        ({"force": True, "env": lambda: Spoiled(1, lambda *results: 1 / 0)}, r"ZeroDivisionError.*test_runs\.py, line"),
        (
            {"force": True, "env": lambda: Spoiled(1, lambda *r: (*r[:4], {"action_mask": [1, 0]}))},
            "first reset did not",
        ),
        ({"force": True, "env": functools.cache(Aim)}, "same environment twice"),
        ({"force": True, "env": Aim, "env_args": {"bias": 1}}, "env_args are for a Gymnasium id"),
        ({"resume": True, "run_id": "other"}, "no checkpoint to resume"),
        ({"run_id": "../up"}, "plain folder name"),
    ]:
        with pytest.raises(rlserve.Error, match=message):
            tiny(tmp_path, **settings)
    assert contents(tmp_path) == before

    for file in run.glob("ckpt-*"):
        file.unlink()
    with pytest.raises(rlserve.InputError, match="already exists"):  # Its best checkpoint is still there.
        tiny(tmp_path)
    tiny(tmp_path, force=True, seed=np.int64(1))
    assert (list(run_folder.checkpoints(run)), run_folder.checkpoints(run / "best")) == ([64], {})
    assert list(curves(run)["Losses/Loss"]) == [64]
    assert (run / "notes.txt").exists()


def test_another_trainer_version_warns_and_the_export_carries_the_checkpoints(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stored_run, "RELEASE", "0.0.7.dev4")
        run = tiny(tmp_path)
    both = rf"written by rlserve 0\.0\.7, but this is rlserve {rlserve.__version__}"
    with pytest.warns(rlserve.VersionWarning, match=both):
        assert rlserve.load(rlserve.export(run, tmp_path / "p.onnx")).manifest["trainer_version"] == "0.0.7"
    with pytest.warns(rlserve.VersionWarning, match=both):
        tiny(tmp_path, resume=True, steps=128)
    assert rlserve.load(rlserve.export(run, tmp_path / "p.onnx")).manifest["trainer_version"] == rlserve.__version__


def test_a_stored_module_is_never_imported_unasked(tmp_path):
    tiny(tmp_path, "tests.support.envs:Aim-v0")
    with pytest.raises(rlserve.InputError, match=r"imports a module.*--env"):
        rlserve.train("ppo", dir=tmp_path, resume=True)


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(b ^ 1 for b in data)])
@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_a_damaged_checkpoint_is_named(cartpole_run, tmp_path, damage, suffix):
    run = shutil.copytree(cartpole_run, tmp_path / "run")
    file = run / f"ckpt-24064.{suffix}"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(rlserve.InvalidModelError, match="ckpt-24064 is damaged"):
        rlserve.export(run, tmp_path / "p.onnx")


def test_a_kill_between_any_two_file_operations_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    def write(prefix):
        for suffix in ("data-00000-of-00001", "index", "replay.npz"):
            prefix.with_name(f"{prefix.name}.{suffix}").write_text(prefix.name)

    run_folder.add_checkpoint(tmp_path, 0, write, keep=1)
    moments = []

    def watched(operation):
        def call(*arguments, **options):
            operation(*arguments, **options)
            found = list(run_folder.checkpoints(tmp_path).values())
            assert run_folder.replay_of(found[-1]).read_text() == found[-1].name
            moments.append(
                {prefix.name: [file.read_text() for file in run_folder.files_of(prefix)] for prefix in found}
            )

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    run_folder.add_checkpoint(tmp_path, 5, write, keep=1)

    assert all(moment and all(files == [name] * 2 for name, files in moment.items()) for moment in moments)
    assert (list(moments[0]), list(moments[-1])) == (["ckpt-0"], ["ckpt-5"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_live_run_refuses_a_second_trainer_and_survives_a_signal(tmp_path, stop):
    settings = ["envs=2", "rollout_steps=4", "epochs=1", "jit=false", "eval_freq=0", f"subprocess={stop != 'SIGKILL'}"]
    command = [sys.executable, "-m", "rlserve", "train", "ppo", "--env", "CartPole-v1", "--dir", tmp_path]
    command += ["--steps", "10000000", "--save-freq", "8" if stop == "SIGKILL" else "400"]
    with (tmp_path / "log").open("w") as log:
        trainer = subprocess.Popen(
            [*command, *(f"--set={each}" for each in settings)], stderr=log, start_new_session=True
        )
    run, deadline = tmp_path / "models/ppo", time.monotonic() + 200
    try:
        while max(run_folder.checkpoints(run), default=0) < 80:
            assert trainer.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        with pytest.raises(rlserve.Error, match="Another trainer is writing"):
            tiny(tmp_path, force=True)
        os.killpg(trainer.pid, getattr(signal, stop))  # A terminal signals the whole group, workers too.
        status = trainer.wait(60)
    finally:
        trainer.kill()

    last, text = max(run_folder.checkpoints(run)), (tmp_path / "log").read_text()
    if stop != "SIGKILL":
        assert (status, "Traceback" in text) == (128 + getattr(signal, stop), False), text
        assert f"is at step {last:,}. Go on with --resume" in text
        assert f"[step={last}]" in text
    rlserve.train("ppo", dir=tmp_path, resume=True, steps=last + 8, subprocess=False)
    assert stored(run)["step"] == last + 8
    assert not list(run.glob(".rlserve-partial-*"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda obs, *rest: (obs * np.nan, *rest), "At step 80 the environment.*'obs' is nan"),
        (lambda obs, reward, *rest: (obs, np.inf, *rest), "At step 80 the environment.*reward is inf"),
    ],
)
def test_nan_stops_the_run_names_the_step_and_keeps_the_last_good_checkpoint(tmp_path, spoil, message):
    with pytest.raises(rlserve.Error, match=f"{message}.*last good checkpoint is .*ckpt-64"):
        tiny(tmp_path, lambda: Spoiled(40, spoil), steps=999, save_freq=32, scale_rewards=False)
    assert rlserve.load(rlserve.export(tmp_path / "models/ppo", tmp_path / "p.onnx")).manifest["source"]["step"] == 64


def test_so_does_a_loss_that_overflows(tmp_path):
    def make():
        steps = itertools.count()
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: r if next(steps) < 40 else 1e30)

    with pytest.raises(rlserve.Error, match=r"At step 96, Losses/Loss became.*last good checkpoint is .*ckpt-64"):
        tiny(tmp_path, make, steps=999, save_freq=32, scale_rewards=False)


@pytest.mark.slow
def test_one_seed_gives_the_same_weights_in_another_process_with_or_without_workers(tmp_path):
    code = """
import rlserve, sys
rlserve.train("ppo", "Pendulum-v1", dir=sys.argv[1], steps=2048, envs=2, seed=3, eval_freq=0, subprocess=True)
"""
    python(code, tmp_path / "workers")
    rlserve.train("ppo", "Pendulum-v1", dir=tmp_path / "inline", steps=2048, envs=2, seed=3, eval_freq=0)
    one, other = (stored(tmp_path / name / "models/ppo") for name in ("inline", "workers"))
    assert [name for name in one if not np.array_equal(one[name], other[name])] == ["run"]


def test_statistics_come_at_each_save_and_summary_and_in_the_log(tmp_path, capsys):
    run = tiny(tmp_path, steps=320, save_freq=160, summary_freq=64, keep_checkpoints=2)
    logged, text = curves(run), capsys.readouterr().err
    assert list(run_folder.checkpoints(run)) == [160, 320]
    assert list(logged["Losses/Policy Loss"]) == [64, 128, 160, 192, 256, 320]
    assert logged["Policy/Learning Rate"][320] == pytest.approx(1e-3 * (1 - 272 / 320))
    assert logged["Environment/Cumulative Reward"] == logged["Environment/Episode Length"]
    assert f"[step=160] Policy/Entropy = {logged['Policy/Entropy'][160]:.6g}.\n" in text


def test_lessons_advance_on_reward_or_progress_and_a_resumed_run_keeps_its_place(tmp_path):
    lessons = [
        {"parameters": {"bias": 100}, "reward": 50, "episodes": 40},
        {"parameters": {"bias": -100}, "reward": 50, "episodes": 1, "progress": 0.7},
        {"parameters": {"bias": 1000}},
    ]
    run = tiny(tmp_path, Aim, steps=192, save_freq=32, lessons=lessons, eval_freq=32, eval_episodes=1)
    tiny(tmp_path, Aim, steps=224, resume=True)

    logged = curves(run)
    assert list(logged["Environment/Lesson"].values()) == [0, 1, 1, 1, 2, 2, 2]
    rewards = logged["Environment/Cumulative Reward"]
    assert [rewards[step] for step in (32, 128, 224)] == pytest.approx([100, -100, 1000], abs=8)
    assert logged["Evaluation/Return"][32] == pytest.approx(1000, abs=8)


@pytest.mark.slow
def test_the_best_checkpoint_outlives_later_ones_and_a_resume(tmp_path):
    class Fading(Aim):
        """The second checkpoint scores best, and does so again when the resumed run tries it."""

        def reset(self, *, seed=None, options=None):
            if seed is not None and seed >= 2**31:
                self.bias = next(scores)
            return super().reset(seed=seed)

    scores = iter([0, 100, 50, 40, 100, 30, 20])
    run = tiny(tmp_path, Fading, steps=128, save_freq=32, keep_checkpoints=1, eval_freq=32, eval_episodes=1)
    rlserve.train("ppo", Fading, dir=tmp_path, resume=True, steps=192)

    steps = [
        rlserve.load(rlserve.export(run, tmp_path / "p", checkpoint=c)).manifest["source"]["step"]
        for c in ("best", None)
    ]
    assert steps == [64, 192]


def signalling(name):
    return lambda *results: (signal.raise_signal(getattr(signal, name)), results)[1]


@pytest.mark.parametrize(
    ("spoil", "step", "ending"),
    [(lambda obs, *rest: (obs * np.nan, *rest), 40, rlserve.Error), (signalling("SIGTERM"), 3, SystemExit)],
    ids=["a fault before its first checkpoint", "a signal before it has learnt"],
)
def test_force_keeps_the_old_run_until_the_new_one_has_a_trained_checkpoint(tmp_path, spoil, step, ending):
    tiny(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ending):
        tiny(tmp_path, lambda: Spoiled(step, spoil), force=True, steps=999, summary_freq=16, eval_freq=0)
    assert contents(tmp_path) == before


def test_sigterm_saves_and_then_ends_a_python_caller(tmp_path):
    with pytest.raises(SystemExit) as ending:
        tiny(tmp_path, lambda: Spoiled(40, signalling("SIGTERM")), steps=999, eval_freq=0)
    assert (ending.value.code, stored(tmp_path / "models/ppo")["step"]) == (143, 64)  # Its last whole rollout.
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_an_untrained_checkpoint_is_exported_only_when_it_is_named(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiny(tmp_path, lambda: Spoiled(3, signalling("SIGINT")), eval_freq=0)
    run, out = tmp_path / "models/ppo", tmp_path / "p.onnx"
    with pytest.raises(rlserve.InputError, match="is untrained"):
        rlserve.export(run, out)
    assert rlserve.load(rlserve.export(run / "ckpt-0", out)).manifest["source"]["step"] == 0


def test_dqn_saves_nothing_untrained(tmp_path):
    settings = TINY | {"warmup_steps": 100, "save_freq": 32, "keep_checkpoints": 9}
    with pytest.raises(rlserve.InputError, match="end within its 100 warmup_steps"):
        rlserve.train("dqn", "CartPole-v1", dir=tmp_path, **settings)
    run = rlserve.train("dqn", "CartPole-v1", dir=tmp_path, **settings | {"steps": 160})
    assert {each.stem for each in run.glob("ckpt-*.index")} == {"ckpt-0", "ckpt-128", "ckpt-160"}


def test_check_does_not_pass_an_untrained_run(tmp_path):
    with pytest.raises(rlserve.Error, match="step"):
        rlserve.train("ppo", lambda: Spoiled(5, lambda obs, *rest: (obs * np.nan, *rest)), dir=tmp_path, **TINY)
    assert not rlserve.check(tmp_path / "models/ppo")
    untrained = rlserve.export(tmp_path / "models/ppo/ckpt-0", tmp_path / "p.onnx")
    assert [each.rule for each in rlserve.check(untrained, strict=True).failures] == ["POLICY_UNTRAINED"]
