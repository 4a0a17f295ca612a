import statistics
import warnings
from pathlib import Path
from typing import Annotated

import typer

from rlserve.cli.arguments import Json, PolicyPath, find_local_modules
from rlserve.cli.output import print_json, printable
from rlserve_runtime.optional import require_extra
from rlserve_runtime.policy import file_of, load


def command(
    path: PolicyPath,
    env: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A Gymnasium id. The default is the one it was trained on."),
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many to play.")] = 20,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="Episode i is reset with seed S + i.")] = 0,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="Do not sample.")] = False,
    max_steps: Annotated[int, typer.Option(min=1, metavar="N", help="Cut an episode off here.")] = 100_000,
    video: Annotated[Path | None, typer.Option(metavar="FILE.gif", help="Record the first episode.")] = None,
    as_json: Json = False,
) -> None:
    """Play episodes through the runtime, and report the mean return and its spread.

    \b
    Example:
      rlserve eval cartpole.onnx --episodes 100 --deterministic --video cartpole.gif
    """
    require_extra("gym", "rlserve eval")
    from rlserve.environments import policy_env
    from rlserve.evaluation import play, require_playable
    from rlserve.video import Recorder

    policy = load(path)
    manifest = file_of(policy).manifest
    find_local_modules()
    env_id, opened = policy_env(manifest, str(path), env, render=video is not None)
    with opened:
        require_playable(policy, opened)
        recorder = Recorder(opened, video) if video else None
        played = list(
            play(
                policy,
                opened,
                episodes=episodes,
                seed=seed,
                deterministic=deterministic,
                max_steps=max_steps,
                watch=recorder.capture if recorder else None,
            )
        )
    if recorder:
        recorder.save()
    if cut := sum(episode.cut_short for episode in played):
        warnings.warn(f"{cut} episodes were cut off at {max_steps:,} steps. Raise --max-steps.", stacklevel=1)

    returns = [episode.total_reward for episode in played]
    result = {
        "env": env_id,
        "episodes": episodes,
        "seed": seed,
        "deterministic": deterministic,
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": statistics.fmean(episode.length for episode in played),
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
