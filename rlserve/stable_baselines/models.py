"""Presents a live Stable-Baselines3 model, with its VecNormalize, as an original to adopt."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import stable_baselines3
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from rlserve.environments.spaces import describe_actions, describe_observations
from rlserve.stable_baselines.networks import step_of
from rlserve_exporters.adoption.original import Family, Original
from rlserve_exporters.adoption.read.torch_module import evaluating, exported
from rlserve_exporters.verification import trajectory
from rlserve_runtime.acting.policy import Policy, file_of
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.manifest import PARAMS, Entry
from rlserve_runtime.format.processing import StateSpec
from rlserve_runtime.format.spec import ObservationSpec, Spec
from rlserve_runtime.format.versions import release_of

_STEPS, _ROWS = 24, 3


def read_model(model: Any, normalizer: Any, spec: Spec | None) -> Original:
    if normalizer is not None and not isinstance(normalizer, VecNormalize):
        raise InputError(
            f"vec_normalize is a {type(normalizer).__name__}, not a VecNormalize. With a live model, "
            "load it with VecNormalize.load. Or pass the paths of both files."
        )
    normalizer = normalizer or model.get_vec_normalize_env()
    wrappers = list(_wrappers(model.get_env()))
    seen = describe_observations(model.observation_space)
    entries = [_raw_entry(entry, model, normalizer, wrappers, spec or Spec()) for entry in seen]
    network = step_of(model.policy, describe_actions(model.action_space)[0])
    observations = tuple(_observation(entry, normalizer) for entry in entries)
    examples = {each.source or "": np.zeros((1, *(each.shape or ())), np.float32) for each in observations}
    state: tuple[StateSpec, ...] = ()
    if network.state_shape:
        examples |= {key: np.zeros((1, *network.state_shape), np.float32) for key in ("h", "c")}
        state = (StateSpec(name="memory", source=("h", "c"), next=("next_h", "next_c")),)

    def step(tensors: dict[str, Any]) -> dict[str, Any]:
        parts = {}
        for entry, wanted, each in zip(entries, seen, observations, strict=True):
            tensor = tensors[each.source or ""]
            parts[entry.path] = tensor if entry.shape == wanted.shape else tensor.permute(0, 3, 1, 2)
        obs = parts[()] if () in parts else {path[0]: tensor for path, tensor in parts.items()}
        return network.step(obs, tuple(tensors[key] for each in state for key in each.source))

    notes = []
    if isinstance(model, OnPolicyAlgorithm):
        if normalizer is None:
            _refuse_lost_normalizer(model, spec or Spec())
    # An off-policy model does not record whether it was trained with VecNormalize.
    elif model.get_env() is None and normalizer is None:
        notes.append(
            "The model has no environment, so if it was trained with VecNormalize, pass that as vec_normalize."
        )
    if any(isinstance(each, VecFrameStack) for each in wrappers):
        notes.append("The observation is the stack of frames that VecFrameStack makes, and the caller keeps it.")
    algorithm = type(model).__name__
    family = Family(
        title=f"Stable-Baselines3's {algorithm}",
        spec=Spec(observations=observations, actions=(network.action,), state=state, defaults=network.defaults),
        source={"trainer": "stable-baselines3", "algorithm": algorithm.lower(), "step": int(model.num_timesteps)},
        trainer_version=release_of(stable_baselines3.__version__),
        notes=tuple(notes),
        learnt_normalizers=tuple(each for each in observations if each.mean),
    )
    return dataclasses.replace(
        exported(model.policy, step, examples, f"The {algorithm} model"),
        family=lambda probe: family,
        final_check=None
        if _changes_behaviour(spec)
        else functools.partial(_compare_with_predict, model, normalizer, family),
    )


def _refuse_lost_normalizer(model: Any, spec: Spec) -> None:
    """Raises if the model's VecNormalize is missing. An on-policy model has `_last_original_obs` only if it had one."""
    if model._last_original_obs is not None and not any(each.mean or each.stddev for each in spec.observations):
        raise InputError(
            "The model was trained with VecNormalize, without which it would misread every observation. "
            "Pass vec_normalize=VecNormalize.load(path, env)."
        )


def _wrappers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        env = vars(env).get("venv")


def _raw_entry(entry: Entry, model: Any, normalizer: Any, wrappers: Sequence[Any], spec: Spec) -> Entry:
    """Returns the entry in the environment's layout. The model itself sees an image with its channels first."""
    space = model.observation_space[entry.path[0]] if entry.path else model.observation_space
    if is_image_space(space):
        turned = (*entry.shape[1:], entry.shape[0])
        inner: list[Any] = [each.venv.observation_space for each in wrappers if isinstance(each, VecTransposeImage)]
        shapes = [(each[entry.path[0]] if entry.path else each).shape for each in inner]
        shapes += [each.shape for each in spec.observations if each.name in (None, entry.name)]
        entry = dataclasses.replace(entry, shape=turned if turned in shapes else entry.shape, low=None, high=None)
    statistics = _statistics(entry, normalizer)
    if statistics is not None and statistics.mean.shape != entry.shape:
        raise InputError(
            f"The VecNormalize has statistics of shape {list(statistics.mean.shape)}, but the model's observation "
            f"{entry.name!r} has shape {list(entry.shape)}. Pass the one that wrapped the model's own observations."
        )
    return entry


def _statistics(entry: Entry, normalizer: Any) -> Any:
    if normalizer is None or not normalizer.norm_obs:
        return None
    return normalizer.obs_rms.get(entry.path[0]) if isinstance(normalizer.obs_rms, Mapping) else normalizer.obs_rms


def _observation(entry: Entry, normalizer: Any) -> ObservationSpec:
    keys = {key: value for key, value in vars(entry).items() if value is not None}
    spec = ObservationSpec(**keys, source=f"input/{entry.tensor}")
    if (statistics := _statistics(entry, normalizer)) is None:
        return spec
    mean, stddev = statistics.mean.ravel().tolist(), np.sqrt(statistics.var + normalizer.epsilon).ravel().tolist()
    clip = float(normalizer.clip_obs) if np.isfinite(normalizer.clip_obs) else None
    if entry.low and entry.high and {*entry.low, *entry.high} == {-normalizer.clip_obs, normalizer.clip_obs}:
        # VecNormalize replaced the image's own bounds with these.
        spec = dataclasses.replace(spec, low=None, high=None)
    return dataclasses.replace(spec, mean=tuple(mean), stddev=tuple(stddev), clip=clip)


def _changes_behaviour(spec: Spec | None) -> bool:
    """Whether the spec does more than describe, so that `predict` is no longer what the policy should match."""
    describing = {"name", "labels", "units", "shape", "masked"}
    entries = (*spec.observations, *spec.actions) if spec else ()
    return any(value is not None and key not in describing for each in entries for key, value in vars(each).items())


def _compare_with_predict(model: Any, normalizer: Any, family: Family, policy: Policy) -> None:
    """Raises unless the policy matches `model.predict` end to end, including the steps outside the graph."""
    manifest, rng = file_of(policy).manifest, np.random.default_rng(0)
    (action,), state = manifest.actions, None
    group = policy.group(_ROWS, seed=0, deterministic=True, extras=[PARAMS + action.tensor])
    for step in range(_STEPS):
        parts = {
            entry.path: trajectory.draw_observation(
                rng, entry, (np.array(each.mean or 0.0), np.array(each.stddev or 1.0)), _ROWS
            ).astype(entry.dtype)
            for entry, each in zip(manifest.observations, family.spec.observations, strict=True)
        }
        obs = parts[()] if () in parts else {path[0]: value for path, value in parts.items()}
        with evaluating(model.policy):
            theirs, state = model.predict(
                normalizer.normalize_obs(obs) if normalizer else obs, state, deterministic=True
            )
        ours = group.act(obs, mask=np.ones((_ROWS, action.choices)) if action.sizes else None)
        theirs, mine = np.reshape(theirs, (_ROWS, -1)), ours.action.reshape(_ROWS, -1)
        if action.sizes:  # Rounding may decide a tie either way, so choices are compared by their scores.
            scores = ours.extras[PARAMS + action.tensor]
            theirs, mine = (np.take_along_axis(scores, x.astype(int) + action.branch_starts, 1) for x in (theirs, mine))
        if (gap := np.abs(theirs - mine).max()) > trajectory.TOLERANCE * np.abs(theirs).max(initial=1):
            raise InvalidModelError(
                f"The adopted policy does not act as the model's predict does: at step {step} it is off by {gap:.3g}. "
                "Nothing was written. If the policy's class changes predict, adopt its network with a spec."
            )
