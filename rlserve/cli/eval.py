import dataclasses
import statistics
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlserve.cli import completion, eval_robot, log_options
from rlserve.cli.arguments import (
    AsJson,
    Deterministic,
    PolicyPath,
    RayAddress,
    SamplingSetting,
    find_local_modules,
    path_option,
    refuse_given,
)
from rlserve.cli.output import FOUND_A_FAULT, print_json, table
from rlserve_runtime.acting.policy import file_of, load
from rlserve_runtime.engines.options import requested_options
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.format.snapshot import RequestedOptions
from rlserve_runtime.support.extras import require_extra
from rlserve_runtime.support.messages import printable

if TYPE_CHECKING:
    from rlserve.logs.rewards import Rewards

_FOR_EPISODES = ("env", "episodes", "seed", "max_steps", "video", "ray")
_FOR_ROBOTS = ("command", "seconds", "push")
_NOT_FOR_ROBOTS = ("env", "episodes", "max_steps", "ray", "temperature", "epsilon", "logs")
_ESTIMATES = {
    "ips": "IPS",
    "snips": "self-normalised",
    "dr": "doubly robust",
    "logged": "as logged",
    "gain": "gain over the log",
    "dr_gain": "doubly robust gain",
}


def command(
    context: typer.Context,
    path: PolicyPath,
    env: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="A Gymnasium id. The default is the one that it was trained on.",
            autocompletion=completion.environments,
        ),
    ] = None,
    episodes: Annotated[int, typer.Option(metavar="N", min=1, help="How many to play.")] = 20,
    seed: Annotated[
        int, typer.Option(metavar="S", min=0, help="Episode i is reset with seed S + i. It also seeds pushes.")
    ] = 0,
    deterministic: Deterministic = False,
    temperature: SamplingSetting = None,
    epsilon: SamplingSetting = None,
    max_steps: Annotated[int, typer.Option(metavar="N", min=1, help="Where to cut an episode off.")] = 100_000,
    video: Annotated[Path | None, path_option("Record the first episode.", metavar="FILE.gif")] = None,
    robot: Annotated[Path | None, path_option("An MJCF or URDF file, to walk in MuJoCo.", metavar="MODEL")] = None,
    command: Annotated[
        list[str] | None,
        typer.Option(
            metavar="X,Y,TURN", help="The robot's speed in m/s and rad/s. May be repeated. The default is five."
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="T", help="How long each of the robot's trials lasts.")] = 10,
    push: Annotated[
        float, typer.Option(metavar="V", help="The m/s that each push adds. 0 runs no pushed trials.")
    ] = 0.5,
    ray: RayAddress = None,
    logs: log_options.Logs = None,
    rewards: log_options.RewardFiles = None,
    id_column: log_options.IdColumn = None,
    reward_column: log_options.RewardColumn = "reward",
    decimal: log_options.Decimal = None,
    duplicates: log_options.Duplicates = None,
    missing_reward: log_options.MissingReward = None,
    as_json: AsJson = False,
) -> None:
    """Measure a policy in an environment, on a simulated robot or from a log.

    \b
    Example:
      rlserve eval cartpole.onnx --episodes 100 --video cartpole.gif
      rlserve eval walk.onnx --robot g1.xml --command 0.5,0,0 --video walk.gif
      rlserve eval next.onnx --logs decisions.jsonl --rewards rewards.csv
    """
    requested = requested_options(deterministic, temperature, epsilon, ())
    source = log_options.rewards_of(
        context, logs, rewards, id_column, reward_column, decimal, duplicates, missing_reward
    )
    if robot:
        refuse_given(context, _NOT_FOR_ROBOTS, "has no effect with --robot")
        eval_robot.walk(path, robot, command or (), seconds=seconds, push=push, seed=seed, video=video, as_json=as_json)
        return
    refuse_given(context, _FOR_ROBOTS, "needs --robot")
    if logs and source:
        refuse_given(context, _FOR_EPISODES, "is for episodes, and --logs plays none")
        _estimate(path, requested, logs, source, as_json)
        return
    if ray is not None:
        refuse_given(context, ["video"], "records in this process, and --ray plays elsewhere")
    _play(
        path,
        requested,
        env=env,
        episodes=episodes,
        seed=seed,
        deterministic=deterministic,
        max_steps=max_steps,
        video=video,
        ray=ray,
        as_json=as_json,
    )


def _estimate(path: Path, requested: RequestedOptions, logs: Sequence[Path], rewards: "Rewards", as_json: bool) -> None:
    from rlserve.logs.estimators import estimate
    from rlserve.logs.joining import Counts, joined
    from rlserve.logs.targets import Target, batches
    from rlserve_runtime.engines.select import open_verified

    target, counts = Target(open_verified(read_policy_file(path)), requested), Counts()
    found = estimate(batches([target], joined(logs, rewards, counts, target.manifest)))
    found = dataclasses.replace(found, doubts=found.doubts + target.doubts + counts.doubts)
    if as_json:
        head = {"policy_id": target.manifest.id, **target.sampling, "supported": not found.doubts}
        tallies = {key: dataclasses.asdict(tally) for key, tally in counts.notes.items()}
        print_json(head | dataclasses.asdict(found) | {"decisions": counts.decisions, "used": counts.used} | tallies)
    else:
        intervals = {label: each for key, label in _ESTIMATES.items() if (each := getattr(found, key))}
        rows = [[label, f"{x.value:.5g}", f"{x.low:.5g} to {x.high:.5g}"] for label, x in intervals.items()]
        print(printable(f"{path} at {target.settings}"))
        print(table([["", "mean reward", "95% interval"], *rows], "<><"))
        lines = [
            f"The effective sample size is {found.effective_sample_size:,.0f}. "
            f"The weights average {found.mean_weight:.3g}, and reach {found.max_weight:.3g}.",
            *counts.lines(rewards),
            *(f"The log cannot support an answer. {doubt}" for doubt in found.doubts),
        ]
        print(*map(printable, lines), sep="\n")
    if found.doubts:
        sys.exit(FOUND_A_FAULT)


def _play(
    path: Path,
    requested: RequestedOptions,
    *,
    env: str | None,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_steps: int,
    video: Path | None,
    ray: str | None,
    as_json: bool,
) -> None:
    require_extra("gym", "rlserve eval")
    from rlserve.environments import policy_env
    from rlserve.environments.statistics import mean_statistics
    from rlserve.evaluation.episodes import play, play_on_ray, require_playable
    from rlserve.evaluation.video import Recorder
    from rlserve.ray_cluster import connected

    policy = load(path)
    manifest = file_of(policy).manifest
    find_local_modules()
    env_id, opened = policy_env(manifest, str(path), env, render=video is not None)
    with opened:
        require_playable(policy, opened)
        recorder = Recorder(opened, video) if video else None
        options: dict[str, Any] = {"episodes": episodes, "seed": seed, "max_steps": max_steps}
        options |= {"deterministic": deterministic, "temperature": requested.temperature, "epsilon": requested.epsilon}
        if ray is None:
            played = list(play(policy, opened, watch=recorder.capture if recorder else None, **options))
        else:
            with connected(ray):
                played = play_on_ray(policy, env_id, **options)
    if recorder:
        recorder.save()
    if cut := sum(episode.cut_short for episode in played):
        warnings.warn(f"{cut} episodes were cut off at {max_steps:,} steps. Raise --max-steps.", stacklevel=1)

    returns = [episode.total_reward for episode in played]
    own = mean_statistics(episode.statistics for episode in played)
    result = {
        "env": env_id,
        "episodes": episodes,
        "seed": seed,
        "deterministic": deterministic,
        **{name: value for name in ("temperature", "epsilon") if (value := getattr(requested, name)) is not None},
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": statistics.fmean(episode.length for episode in played),
        "statistics": {name: {"mean": mean, "episodes": count} for name, (mean, count) in own.items()},
        "returns": returns,
    }
    if as_json:
        print_json(result)
        return
    summary = (
        "{env}: mean return {mean_return:.5g} +/- {std_return:.3g} over {episodes} episodes "
        "(min {min_return:.5g}, max {max_return:.5g}, mean length {mean_length:.5g})"
    )
    print(printable(summary.format(**result)))
    for name, (mean, count) in own.items():
        print(printable(f"  {name}: mean {mean:.5g}" + f", in the {count} that report it" * (count < episodes)))
