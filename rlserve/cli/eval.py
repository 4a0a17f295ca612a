import statistics
import warnings
from pathlib import Path

import click

from rlserve.cli.arguments import PATH, as_json, find_local_modules, policy_path
from rlserve.cli.output import print_json, printable
from rlserve_runtime.optional import require_extra
from rlserve_runtime.policy import file_of, load


@click.command("eval")
@policy_path
@click.option("--env", metavar="ID", help="A Gymnasium id. The default is the one that it was trained on.")
@click.option("--episodes", metavar="N", type=click.IntRange(1), default=20, show_default=True)
@click.option("--seed", metavar="S", type=click.IntRange(0), default=0, help="Episode i is reset with seed S + i.")
@click.option("--deterministic", is_flag=True, help="Do not sample.")
@click.option("--max-steps", metavar="N", type=click.IntRange(1), default=100_000, help="Cut an episode off here.")
@click.option("--video", metavar="FILE.gif", type=PATH, help="Record the first episode.")
@as_json
def command(
    path: Path,
    env: str | None,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_steps: int,
    video: Path | None,
    as_json: bool,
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
