"""Finds and reads the statistics that Stable-Baselines3's `VecNormalize` saves apart from the model."""

import glob
import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlserve_exporters.adoption.checkpoints.pickles import Record, array_of, read_pickle
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array


@dataclass(frozen=True)
class Normaliser:
    mean: Array
    stddev: Array
    clip: float


def find_vec_normalize(model: Path) -> Path | None:
    """Looks where CheckpointCallback and the RL Zoo put it, and then for any such file beside the model."""
    of_this_step = re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", model.stem)
    own = [f"{glob.escape(of_this_step)}.pkl"] if of_this_step != model.stem else []
    usual = [f"{glob.escape(model.stem)}/vecnormalize.pkl", "*[vV]ec*[nN]orm*.pkl"]
    zoo = [f"{glob.escape(model.absolute().parent.name.rpartition('_')[0])}/vecnormalize.pkl".lstrip("/")]
    for pattern in (*own, *usual, *zoo):
        found = sorted(model.parent.glob(pattern))
        if len(found) > 1:
            names = ", ".join(each.name for each in found[:5])
            raise InputError(f"Beside {model} are {names}. Pass the one that it was trained with as --vec-normalize.")
        if found:
            return found[0]
    return None


def read_vec_normalize(path: Path) -> dict[str | None, Normaliser]:
    """Returns the normaliser for each key of a Dict observation, or under None for a plain one."""
    data = limits.read_file(path, limits.DOCUMENT, InvalidModelError)
    saved = read_pickle(io.BytesIO(data), str(path)) if data.startswith(b"\x80") else None
    if not (isinstance(saved, Record) and saved.name.endswith(".VecNormalize") and isinstance(saved.state, dict)):
        raise InputError(f"{path} is not a file that VecNormalize.save wrote. Pass that one as --vec-normalize.")
    if not saved.state["norm_obs"]:
        return {}
    running, epsilon, clip = saved.state["obs_rms"], array_of(saved.state["epsilon"]), array_of(saved.state["clip_obs"])
    return {
        key: Normaliser(array_of(each.state["mean"]), np.sqrt(array_of(each.state["var"]) + epsilon), float(clip))
        for key, each in (running.items() if isinstance(running, dict) else [(None, running)])
    }
