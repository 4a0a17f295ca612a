"""Finds, adds and removes the checkpoints in a run's folder. Needs no TensorFlow.

A checkpoint is `ckpt-STEP.index` and a data file. The index is moved in last and removed first, so a
visible checkpoint is always complete, even if the process was killed. The last one may also have a replay buffer.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from rlserve_exporters import atomic
from rlserve_runtime.errors import Error, InputError
from rlserve_runtime.support.file_lock import locked
from rlserve_runtime.support.messages import brief

BEST = "best"
"""The subfolder that keeps the checkpoint with the highest evaluation return."""


def checked_run_id(run_id: str) -> str:
    if not re.fullmatch(r"[^/\\:\x00-\x1f]+", run_id) or not run_id.strip(". "):
        raise InputError(f"The run id {brief(run_id)} must be a plain folder name. Choose the place with --dir.")
    return run_id


def checkpoints(folder: Path) -> dict[int, Path]:
    """Returns the checkpoint prefixes by step, oldest first."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    steps = sorted(int(found[1]) for name in names if (found := re.fullmatch(r"ckpt-([0-9]+)\.index", name)))
    return {step: folder / f"ckpt-{step}" for step in steps}


def last_step(folder: Path) -> int | None:
    """Returns the step of a run's last checkpoint, or of its best if only that is left, or None if there is no run."""
    return max(checkpoints(folder) or checkpoints(folder / BEST), default=None)


def files_of(prefix: Path) -> list[Path]:
    """Returns a checkpoint's files, with the index last."""
    pattern = re.escape(prefix.name) + r"\.(index|data-[0-9]+-of-[0-9]+)"
    return sorted(path for path in prefix.parent.iterdir() if re.fullmatch(pattern, path.name))


def replay_of(prefix: Path) -> Path:
    return prefix.with_name(f"{prefix.name}.replay.npz")


def checkpoint_at(source: Path) -> Path | None:
    """Returns the checkpoint prefix for a run's folder (its last checkpoint), a prefix or one of its files."""
    if source.is_dir():
        return next(reversed(checkpoints(source).values()), None)
    prefix = source.with_name(re.sub(r"\.(index|data-[0-9]+-of-[0-9]+)$", "", source.name) or source.name)
    return prefix if prefix.with_name(f"{prefix.name}.index").is_file() else None


def find_checkpoint(source: Path, which: object = None) -> Path:
    """Like `checkpoint_at`, but raises if there is none. For a run's folder, `which` is "last", "best" or a step."""
    if not source.is_dir():
        prefix = checkpoint_at(source)
        if prefix is None:
            run = Path("models", source.name)
            hint = f"Did you mean {run}?" if checkpoints(run) else "Pass a run's folder, such as models/ppo."
            raise InputError(f"{source} is not a training run or a checkpoint. {hint}")
        if which is not None:
            raise InputError(f"{source} is one checkpoint. To choose {brief(which)}, pass the run's folder.")
        return prefix
    found = checkpoints(source / BEST if which == BEST else source)
    if not found and which == BEST and checkpoints(source):
        raise InputError(f"{source} has no best checkpoint. Train with eval_freq above 0, or export the last.")
    if not found:
        raise InputError(f"{source} holds no checkpoint. Pass a run's folder, such as models/ppo.")
    if which in (None, "last", BEST):
        return found[max(found)]
    if not isinstance(which, int) or which not in found:
        raise InputError(f"{source} has no checkpoint {brief(which)}. Pass 'last', 'best' or one of {list(found)}.")
    return found[which]


def move_in(folder: Path, step: int, write: Callable[[Path], object]) -> None:
    """Calls `write` to make a checkpoint in a staging folder, and then moves it into the run's folder."""
    prefix = folder / f"ckpt-{step}"
    with atomic.staging(prefix) as staging:
        write(staging / prefix.name)
        for path in [*staging.glob("*.replay.npz"), *files_of(staging / prefix.name)]:
            atomic.commit(path, folder / path.name)
    # TensorFlow's own tools, such as tf.train.latest_checkpoint, look for this file.
    atomic.write_bytes(folder / "checkpoint", f'model_checkpoint_path: "{prefix.name}"\n'.encode())
    _remove_earlier_replays(folder)


def add_checkpoint(folder: Path, step: int, write: Callable[[Path], object], keep: int) -> None:
    """Like `move_in`, and then removes the oldest checkpoints so that `keep` remain."""
    if step in checkpoints(folder):  # Its files cannot be replaced in one move.
        return
    move_in(folder, step, write)
    others = [each for number, each in checkpoints(folder).items() if number != step]
    for old in others[: max(0, len(others) + 1 - keep)]:
        with contextlib.suppress(OSError):  # On Windows, one that is being exported stays until the next time.
            _remove(old)


def add_best(folder: Path, step: int, write: Callable[[Path], object]) -> None:
    """Replaces a run's best checkpoint.

    A killed run may have saved its best after the step that it resumes from. The new best then gets a higher number,
    so that no name is reused and the later one is always the better. The step stored inside it is the true step.
    """
    last = max(checkpoints(folder / BEST), default=-1)
    add_checkpoint(folder / BEST, max(step, last + 1), write, keep=1)


def remove_checkpoints(folder: Path) -> None:
    """Removes a run's checkpoints, the latest one last. Other files in the folder are kept."""
    with atomic.writing(folder):
        for each in (folder / BEST, folder):
            (each / "checkpoint").unlink(missing_ok=True)
            for prefix in checkpoints(each).values():
                _remove(prefix)
        _remove_earlier_replays(folder)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Locks the run's folder for this process, and removes the partial files that a killed trainer left."""
    with contextlib.ExitStack() as stack:
        with atomic.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / ".lock").open("ab", buffering=0))
            try:
                stack.enter_context(locked(file, wait=False))
            except BlockingIOError:
                raise Error(f"Another trainer is writing {folder}. Wait for it, or choose another --run-id.") from None
            atomic.probe(folder)  # The lock may be writable in a folder that is not.
            _sweep(folder)
            _sweep(folder / BEST)
        yield


def _sweep(folder: Path) -> None:
    atomic.sweep(folder)
    whole = {path for prefix in checkpoints(folder).values() for path in files_of(prefix)}
    for path in set(folder.glob("ckpt-*")) - whole:
        if re.fullmatch(r"ckpt-[0-9]+\.data-[0-9]+-of-[0-9]+", path.name):
            path.unlink()
    _remove_earlier_replays(folder)


def _remove_earlier_replays(folder: Path) -> None:
    """Removes the replay buffers of all but the last checkpoint, and any whose checkpoint a kill cut short."""
    last = checkpoint_at(folder)
    for path in folder.glob("ckpt-*.replay.npz"):
        if re.fullmatch(r"ckpt-[0-9]+\.replay\.npz", path.name) and not (last and path == replay_of(last)):
            path.unlink()


def _remove(prefix: Path) -> None:
    for path in reversed(files_of(prefix)):
        path.unlink()
