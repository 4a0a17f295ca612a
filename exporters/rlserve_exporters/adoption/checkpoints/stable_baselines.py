"""The `.zip` of Stable-Baselines3 and sb3-contrib: `data` has the settings and spaces, and `policy.pth` the weights."""

import base64
import dataclasses
import io
import json
import math
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlserve_exporters.adoption.checkpoints import spaces
from rlserve_exporters.adoption.checkpoints.network import ACTIVATIONS, Network
from rlserve_exporters.adoption.checkpoints.pickles import Record, array_of, read_pickle
from rlserve_exporters.adoption.checkpoints.tensors import read_torch
from rlserve_exporters.adoption.checkpoints.vec_normalize import Normaliser, find_vec_normalize, read_vec_normalize
from rlserve_exporters.adoption.original import Family, Original
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.manifest import Defaults
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec
from rlserve_runtime.format.versions import release_of
from rlserve_runtime.support import limits

# The modules whose policies are known, with each one's algorithm. Several share those of "common".
_ALGORITHMS = {
    "stable_baselines3.common": "PPO",
    "sb3_contrib.common.maskable": "MaskablePPO",
    "sb3_contrib.common.recurrent": "RecurrentPPO",
    "stable_baselines3.sac": "SAC",
    "sb3_contrib.tqc": "TQC",
    "stable_baselines3.td3": "TD3",
    "stable_baselines3.dqn": "DQN",
    "sb3_contrib.qrdqn": "QRDQN",
}
_ACTORS = {"SAC": "actor.", "TQC": "actor.", "TD3": "actor.", "DQN": "q_net.", "QRDQN": "quantile_net."}
_NOT_FOR_ACTING = r"critic|\w+_target\.|value_net|mlp_extractor\.value_net|vf_features|lstm_critic"
_EXTRACTORS = "stable_baselines3.common.torch_layers."
_MOST_BOUNDS = 1024  # Beyond this, a bound for each element would bloat the manifest.


class _Settings:
    """The file's `data`. A value that JSON cannot hold is a pickle, and is read only if it is needed."""

    def __init__(self, text: bytes, name: str) -> None:
        limits.DOCUMENT.check(len(text), f"{name}, in its settings,", InvalidModelError)
        self.plain, self._name = json.loads(text), name

    def __getitem__(self, key: str) -> Any:
        value = self.plain.get(key)
        if isinstance(value, dict) and ":serialized:" in value:
            return read_pickle(io.BytesIO(base64.b64decode(value[":serialized:"])), self._name)
        return value


def read_zip(
    archive: zipfile.ZipFile, name: str, path: Path | None, vec_normalize: Path | None, spec: Callable[[], Spec]
) -> Original:
    """`spec` may say that an image has its channels last."""
    settings = _Settings(archive.read("data"), name)
    net = Network(name, read_torch(archive.read("policy.pth"), name), _NOT_FOR_ACTING)
    options, algorithm = settings["policy_kwargs"] or {}, _algorithm(net, settings)
    prefix = _ACTORS.get(algorithm, "pi_" if any(key.startswith("pi_features") for key in net.weights) else "")
    for key in [key for key in net.weights if prefix == "pi_" and key.startswith("features_extractor.")]:
        net.take(key)  # A second name for the actor's extractor.
    vec_normalize, notes = _normaliser_file(settings, algorithm, name, path, vec_normalize, spec)
    normalisers = read_vec_normalize(vec_normalize) if vec_normalize else {}
    x, observations = _features(net, settings, f"{prefix}features_extractor", normalisers, spec)

    hidden = _activation(net, options.get("activation_fn"), "relu" if algorithm in _ACTORS else "tanh")
    keys = spaces.keys_of(settings["action_space"])
    action, sde = ActionSpec(source="actions", **keys), options | {"use_sde": settings["use_sde"]}
    if algorithm in ("DQN", "QRDQN"):
        x = net.mlp(x, net.layers(prefix + prefix[:-1]), hidden, "none")
        if algorithm == "QRDQN":
            count = sum(action.sizes or ())
            x = net.graph("ReduceMean", net.graph.reshape(x, net.widths[x] // count, count), [1], keepdims=0)
    elif algorithm == "TD3":
        x = net.mlp(x, [*net.layers("actor.latent_pi"), *net.layers("actor.mu")], hidden, "tanh")
        low, high = np.array(action.low), np.array(action.high)
        scale, offset = tuple(((high - low) / 2).tolist()), tuple(((high + low) / 2).tolist())
        action = dataclasses.replace(action, distribution="deterministic", scale=scale, offset=offset)
    elif algorithm in _ACTORS:
        x, action = _soft_actor(net, net.mlp(x, net.layers("actor.latent_pi"), hidden, hidden), action, sde)
    else:
        layers = [*net.layers("mlp_extractor.shared_net"), *net.layers("mlp_extractor.policy_net")]
        x, action = _actor_critic(net, net.mlp(net.recurrent(x, "lstm_actor"), layers, hidden, hidden), action, sde)
        action = dataclasses.replace(action, masked=algorithm == "MaskablePPO" or None)
    net.output("actions", x)

    defaults = Defaults(temperature=0.0 if algorithm in ("DQN", "QRDQN") else None)
    version = next((each for each in archive.namelist() if each == "_stable_baselines3_version"), None)
    family = Family(
        title=f"Stable-Baselines3's {algorithm}",
        spec=Spec(observations=observations, actions=(action,), state=net.state, defaults=defaults),
        source={"trainer": "stable-baselines3", "algorithm": algorithm.lower(), "step": _steps(settings)},
        trainer_version=release_of(archive.read(version).decode() if version else "0.0.0"),
        notes=tuple(notes),
    )
    return dataclasses.replace(net.finished(family), files=(vec_normalize,) if vec_normalize else ())


def _steps(settings: _Settings) -> int:
    return int(array_of(settings["num_timesteps"] or 0))


def _algorithm(net: Network, settings: _Settings) -> str:
    """Refuses a policy or an extractor of the user's own, since its code could do anything with the weights."""
    policy, extractor = settings["policy_class"], (settings["policy_kwargs"] or {}).get("features_extractor_class")
    algorithm = _ALGORITHMS.get(policy.name.partition(".policies.")[0])
    if algorithm is None:
        raise net.refusal("its policy's class is not one that rlserve knows")
    if extractor and not extractor.name.startswith(_EXTRACTORS):
        raise net.refusal("its features extractor is a class of your own")
    if algorithm == "PPO" and "n_epochs" not in settings.plain:
        return "TRPO" if "cg_max_steps" in settings.plain else "A2C"
    return algorithm


def _activation(net: Network, given: Record | None, default: str) -> str:
    if given is None:
        return default
    names = {each.replace("_", ""): each for each in ACTIVATIONS} | {"identity": "none"}
    if not (given.name.startswith("torch.nn.") and given.arguments is None and given.short_name.lower() in names):
        raise net.refusal(f"its activation is {given.short_name!r}, and not one of {', '.join(ACTIVATIONS)}")
    return names[given.short_name.lower()]


def _normaliser_file(
    settings: _Settings, algorithm: str, name: str, path: Path | None, given: Path | None, spec: Callable[[], Spec]
) -> tuple[Path | None, list[str]]:
    """An on-policy model that has run has `_last_original_obs` only if it had a VecNormalize. No other model tells."""
    tells = algorithm not in _ACTORS and "_last_original_obs" in settings.plain and _steps(settings) > 0
    had_none = tells and settings.plain["_last_original_obs"] is None
    if not given and (had_none or any(each.mean or each.stddev for each in spec().observations)):
        return None, []
    if found := given or (path and find_vec_normalize(path)):
        return found, [f"Put the normaliser of {found} into the graph, so pass raw observations."]
    if tells:
        raise InputError(
            f"{name} was trained with VecNormalize, without which it would misread every observation. "
            "Pass the file that VecNormalize.save wrote as --vec-normalize."
        )
    return None, ["No VecNormalize file is beside it. If it was trained with one, pass that as --vec-normalize."]


def _features(
    net: Network, settings: _Settings, prefix: str, normalisers: Mapping[Any, Normaliser], spec: Callable[[], Spec]
) -> tuple[str, tuple[ObservationSpec, ...]]:
    """Adds the inputs, the normaliser, `preprocess_obs` and the features extractor."""
    graph, parts, features, entries = net.graph, spaces.parts_of(settings["observation_space"]), [], []
    if normalisers.keys() - parts.keys():
        raise InputError(f"The VecNormalize is for other observations than those of {net.name}. Pass its own.")
    for key, space in parts.items():
        keys, source = spaces.keys_of(space), "obs" if key is None else f"obs/{key}"
        shape, normaliser = keys["shape"], normalisers.get(key)
        is_image = len(shape) == 3 and keys["dtype"] == "uint8" and {*keys["low"], *keys["high"]} == {0, 255}
        turned = (*shape[1:], *shape[:1])
        if is_image and any(x.shape == turned != shape for x in spec().observations if x.name in (None, key)):
            x, keys["shape"] = graph("Transpose", net.input(source, turned, "uint8"), perm=[0, 3, 1, 2]), turned
        else:
            x = net.input(source, shape, "uint8" if is_image else "float32")
        if normaliser:
            if normaliser.mean.shape != shape:
                raise InputError(
                    f"The VecNormalize has statistics of shape {list(normaliser.mean.shape)}, but {net.name} takes "
                    f"{list(shape)}. Pass the one that wrapped the model's own observations."
                )
            x = net.normalised(x, normaliser.mean, normaliser.stddev, normaliser.clip)
        if is_image and (settings["policy_kwargs"] or {}).get("normalize_images", True):
            x = graph("Div", x, 255.0)
        if is_image or math.prod(shape) > _MOST_BOUNDS or (normaliser and len(shape) == 3):
            keys |= {"low": None, "high": None}
        extractor = prefix if key is None else f"{prefix}.extractors.{key}"
        if f"{extractor}.cnn.0.weight" in net.weights:
            features.append(_nature_cnn(net, x, extractor))
        elif space.short_name in ("Discrete", "MultiDiscrete"):
            features.append(_one_hot(net, x, keys["sizes"]))
        else:
            features.append(net.sized(graph.reshape(x, math.prod(shape)), math.prod(shape)))
        entries.append(ObservationSpec(name=key, path=() if key is None else (key,), source=source, **keys))
    return net.sized(graph.concat(features), sum(net.widths[each] for each in features)), tuple(entries)


def _one_hot(net: Network, x: str, sizes: tuple[int, ...]) -> str:
    repeated = net.graph.take(net.graph.reshape(x, len(sizes)), np.repeat(range(len(sizes)), sizes).tolist())
    choices = np.concatenate([np.arange(size, dtype=np.float32) for size in sizes])
    return net.sized(net.graph.to_float(net.graph("Equal", repeated, choices)), sum(sizes))


def _nature_cnn(net: Network, x: str, prefix: str) -> str:
    for layer, stride in ((0, 4), (2, 2), (4, 1)):
        weight, bias = (net.take(f"{prefix}.cnn.{layer}.{key}") for key in ("weight", "bias"))
        x = net.graph("Relu", net.graph("Conv", x, weight, bias, strides=[stride, stride]))
    width = net.take(f"{prefix}.linear.0.weight").shape[1]
    return net.mlp(net.sized(net.graph.reshape(x, width), width), [f"{prefix}.linear.0"], "relu", "relu")


def _actor_critic(net: Network, latent: str, action: ActionSpec, options: Mapping[str, Any]) -> tuple[str, ActionSpec]:
    x = net.linear(latent, "action_net")
    if action.sizes:
        return x, dataclasses.replace(action, binary=net.widths[x] != sum(action.sizes) or None)
    if not options["use_sde"]:
        stddev = tuple(np.exp(net.take("log_std")).tolist())
        return x, dataclasses.replace(action, distribution="gaussian", stddev=stddev)
    distribution: Any = "tanh_gaussian" if options.get("squash_output") else "gaussian"
    spread = _sde_stddev(net, latent, net.take("log_std"), net.widths[x], options)
    return x, dataclasses.replace(action, distribution=distribution, stddev=net.output("stddev", spread))


def _soft_actor(net: Network, latent: str, action: ActionSpec, options: Mapping[str, Any]) -> tuple[str, ActionSpec]:
    graph, is_clipped = net.graph, "actor.mu.0.weight" in net.weights
    mean = net.linear(latent, "actor.mu.0" if is_clipped else "actor.mu")
    if options["use_sde"]:
        spread = _sde_stddev(net, latent, net.take("actor.log_std"), net.widths[mean], options)
    else:
        spread = graph("Exp", graph("Clip", net.linear(latent, "actor.log_std"), -20.0, 2.0))
    if is_clipped:
        limit = float(array_of(options.get("clip_mean", 2.0)))
        mean = graph("Clip", mean, -limit, limit)
    return mean, dataclasses.replace(action, distribution="tanh_gaussian", stddev=net.output("stddev", spread))


def _sde_stddev(net: Network, latent: str, log_std: Any, count: int, options: Mapping[str, Any]) -> str:
    """gSDE's noise is the latent times a random matrix, so its variance is `latent² @ std²`."""
    std = np.exp(log_std)
    if options.get("use_expln"):
        std = np.where(log_std > 0, np.log1p(log_std.clip(0) + 1e-6) + 1, std)
    graph, squares = net.graph, np.broadcast_to(std**2, (net.widths[latent], count))
    return graph("Sqrt", graph("Add", graph("MatMul", graph("Mul", latent, latent), squares), 1e-6))
