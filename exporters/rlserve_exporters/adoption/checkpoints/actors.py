"""The actors of rsl_rl, rl_games and skrl, and a plain MLP. Each function returns None for another trainer's file.

These checkpoints hold only tensors, so the user gives the activation. The normaliser goes into the graph.
"""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from rlserve_exporters.adoption.checkpoints.network import Network, activations, natural_order, under
from rlserve_exporters.adoption.checkpoints.tensors import Tensors
from rlserve_exporters.adoption.original import Family, Original
from rlserve_runtime.format.manifest import Defaults
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec
from rlserve_runtime.support.arrays import Array

_ACTIONS = "actions"
_MOST_MODULES = 6  # Every order of them is tried.


def rsl_rl(tensors: Tensors, name: str, activation: str | None) -> Original | None:
    """From release 4, the actor has a dict of its own. Before, it shared `model_state_dict` with the critic."""
    if weights := under("student_state_dict.", tensors) or under("actor_state_dict.", tensors):
        mlp, memory, normaliser, stddev = "mlp", "rnn.rnn", "obs_normalizer", "distribution.{}_param"
    else:
        weights = under("model_state_dict.", tensors)
        mlp = "student" if "student.0.weight" in weights else "actor"
        memory, normaliser, stddev = f"memory_{mlp[0]}.rnn", f"{mlp}_obs_normalizer", "{}"
        weights |= {f"{normaliser}.{key}": each for key, each in under("obs_norm_state_dict.", tensors).items()}
    if f"{mlp}.0.weight" not in weights or not any(key.startswith(("critic", "teacher", "mlp")) for key in weights):
        return None
    net = Network(name, weights, r"critic|teacher|memory_[ct]\.|.*normalizer\.(_var|count)$")
    x = net.input_for(layers := net.layers(mlp), memory)
    if f"{normaliser}._mean" in weights:
        x = net.normalised(x, net.take(f"{normaliser}._mean"), net.take(f"{normaliser}._std") + 1e-2)
    x = net.mlp(net.recurrent(x, memory), layers, *activations(activation, name, with_last=False))
    action, notes = None, ["The action is the network's mean, unscaled. For joint targets, pass --config or a spec."]
    if stddev.format("std") in weights:
        action = _gaussian(net, x, net.take(stddev.format("std")).clip(1e-6))
    elif stddev.format("log_std") in weights:
        action = _gaussian(net, x, np.exp(net.take(stddev.format("log_std")).clip(np.log(1e-6), np.log(1e6))))
    elif "distribution.range_scale" in weights:
        x = net.graph("Tanh", net.graph.columns(x, 0, net.widths[x] // 2, net.widths[x]))
        x = net.graph("Mul", x, net.take("distribution.range_scale"))
        x = net.graph("Add", x, net.take("distribution.range_offset"))
        action, notes = ActionSpec(source=_ACTIONS, distribution="deterministic"), ["The action is the squashed mean."]
    else:
        notes = [
            "With a stddev that depends on the state, the output has the means and then the stddevs or their logs."
        ]
    return _finished(net, x, action, "rsl_rl", activation, notes)


def rl_games(tensors: Tensors, name: str, activation: str | None) -> Original | None:
    if not (weights := under("model.a2c_network.", tensors)):
        return None
    weights |= under("running_mean_std.", tensors) | under("model.running_mean_std.", tensors)
    net = Network(name, weights, r"critic_|value\.|c_rnn\.|c_layer_norm\.|count$")
    heads = net.layers("logits") or ["logits" if "logits.weight" in weights else "mu"]
    if any("rnn" in key or "cnn" in key for key in weights):
        raise net.refusal("where its recurrent or convolutional layers go is in its config, and not in the checkpoint")
    hidden, last = activations(activation, name, with_last=heads == ["mu"])
    x = net.input_for([*net.layers("actor_mlp"), *heads])
    if "running_mean" in weights:
        x = net.normalised(x, net.take("running_mean"), np.sqrt(net.take("running_var") + 1e-5), clip=5.0)
    x = net.mlp(x, net.layers("actor_mlp"), hidden, hidden)
    if heads != ["mu"]:
        logits = [net.linear(x, each) for each in heads]
        action = ActionSpec(source=_ACTIONS, sizes=tuple(net.widths[each] for each in logits))
        return _finished(net, net.graph.concat(logits), action, "rl_games", activation, [])
    mean = net.activated(net.linear(x, "mu"), last)
    spread = np.exp(net.take("sigma")) if "sigma" in weights else net.graph("Exp", net.linear(x, "sigma"))
    notes = [
        "The action is not clipped. With clip_actions, rl_games clips it to [-1, 1] and stretches that over the "
        "environment's bounds: give the action's clip, scale and offset in a spec.",
        "With a temperature it is sampled, and sigma is taken to be a log-stddev, as in continuous_a2c_logstd.",
    ]
    return _finished(net, mean, _gaussian(net, mean, spread), "rl_games", activation, notes)


def skrl(tensors: Tensors, name: str, activation: str | None) -> Original | None:
    weights, modules = under("policy.", tensors), {key.partition(".")[0] for key in tensors}
    others = r"value|critic_\d|target_\w+|\w+_preprocessor"
    if not (weights and ("log_std_parameter" in weights or any(re.fullmatch(others, key) for key in modules))):
        return None
    # Release 1 called the observation a state. From release 2, the state is what only the critic sees.
    scaler = "observation_preprocessor" if "observation_preprocessor" in modules else "state_preprocessor"
    net = Network(name, weights | under(f"{scaler}.", tensors), r"value_layer\.|current_count$")
    x, notes = net.input_for(layers := _chain(net, r"value_layer\.")), []
    if scaler in modules:
        x = net.normalised(x, net.take("running_mean"), np.sqrt(net.take("running_variance")) + 1e-8, clip=5.0)
        notes.append(f"Applied its {scaler}, with skrl's default clip of 5. Pass raw observations.")
    x, action = net.mlp(x, layers, *activations(activation, name, with_last=True)), None
    if "log_std_parameter" in weights:
        action = _gaussian(net, x, np.exp(net.take("log_std_parameter").clip(-20, 2)))
        notes.append("The action is the mean, unclipped. With clip_actions, give its low and high in a spec.")
    return _finished(net, x, action, "skrl", activation, notes)


def plain_mlp(tensors: Tensors, name: str, activation: str | None) -> Original:
    """A critic and a learnt stddev are left out, so the spec says what the one output means."""
    apart = r"(.*\.)?(\w*(critic|value|log_?std|optimizer)\w*)(\.|$)"
    net = Network(name, tensors, apart)
    layers = _chain(net, apart)
    x = net.mlp(net.input_for(layers), layers, *activations(activation, name, with_last=True))
    notes = [f"The layers run in the order {', '.join(layers)}."]
    if left := [key for key in tensors if re.match(apart, key)]:
        notes.append(f"Left out {left[0]}" + f" and {len(left) - 1} more." * (len(left) > 1))
    return _finished(net, x, None, "PyTorch", activation, notes)


def _chain(net: Network, apart: str) -> list[str]:
    """Orders the linear layers: by number within a module, and the modules in the one order that their sizes allow.

    A file's own order is that of `__init__`, or of the alphabet, and need not be that of `forward`.
    """
    shapes = {
        key.removesuffix(".weight"): each.shape
        for key, each in net.weights.items()
        if key.endswith(".weight") and each.ndim == 2 and not re.match(apart, key)
    }
    modules: dict[str, list[str]] = {}
    for layer in sorted(shapes, key=natural_order):
        modules.setdefault(re.sub("[0-9]+$", "", layer), []).append(layer)
    orders = itertools.permutations(modules.values()) if len(modules) <= _MOST_MODULES else ()
    chains = [[layer for module in order for layer in module] for order in orders]
    fitting = [each for each in chains if all(shapes[a][0] == shapes[b][1] for a, b in itertools.pairwise(each))]
    if len(fitting) != 1:
        raise net.refusal("its layers fit in several orders" if fitting else "its layers do not form one chain")
    return fitting[0]


def _gaussian(net: Network, mean: str, stddev: Array | str) -> ActionSpec:
    spread = net.output("stddev", stddev) if isinstance(stddev, str) else tuple(stddev.ravel().tolist())
    if not isinstance(stddev, str) and not (stddev.size in (1, net.widths[mean]) and np.isfinite(stddev).all()):
        raise net.refusal("its stddev does not fit its actions")
    return ActionSpec(source=_ACTIONS, distribution="gaussian", stddev=spread)


def _finished(
    net: Network, x: str, action: ActionSpec | None, trainer: str, activation: str | None, notes: Sequence[str]
) -> Original:
    """Like these trainers' play scripts, the policy does not explore by default."""
    net.output(_ACTIONS, x)
    spec = Spec(
        observations=(ObservationSpec(source="obs"),),
        actions=(action,) if action else (),
        state=net.state,
        defaults=Defaults(temperature=None if trainer == "PyTorch" else 0.0),
    )
    source = {"trainer": trainer.lower(), "activation": activation}
    return net.finished(Family(title=trainer, spec=spec, source=source, notes=tuple(notes), lacks_actions=not action))
