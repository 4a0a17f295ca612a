"""`rlserve.adopt`: turns another tool's file, or a model in memory, into a policy file."""

import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

from rlserve_exporters.adoption import pipeline
from rlserve_exporters.adoption.configs.by_format import read_config, unknown_format
from rlserve_exporters.adoption.original import Original
from rlserve_exporters.adoption.pipeline import Adoption
from rlserve_exporters.adoption.read import folder
from rlserve_exporters.adoption.read.by_kind import ReadOptions, read_original
from rlserve_exporters.adoption.read.encoder import with_encoder
from rlserve_exporters.adoption.spec.layers import Given
from rlserve_exporters.destination import checked_destination
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.processing import ENCODER
from rlserve_runtime.format.spec import Spec, SpecSource, read_spec
from rlserve_runtime.support.extras import require_extra

__all__ = ["Adoption", "adopt"]

PathLike = str | os.PathLike[str]


def adopt(
    source: Any,
    out: PathLike,
    spec: SpecSource | None = None,
    *,
    vec_normalize: Any = None,
    activation: str | None = None,
    config: PathLike | None = None,
    robot: PathLike | None = None,
    encoder: PathLike | None = None,
    trust: bool = False,
) -> Adoption:
    """Writes a policy file, after verifying that it acts as the original does. The original is never changed.

    Args:
        source: The path of an ONNX file, a checkpoint, a trainer's folder, a SavedModel, a K-Scale archive, or a
            TensorFlow Lite or TorchScript file; a file's bytes; a Stable-Baselines3 model; or a `torch.nn.Module`.
        spec: A TOML or JSON file, or a dict, for what the original does not say. Where one is needed and
            missing, the error holds a draft.
        vec_normalize: The VecNormalize that a Stable-Baselines3 model was trained with: the path of its file
            for a `.zip`, and the object for a live model. It is found by itself beside the one, or around the other.
        activation: For a checkpoint that holds only weights, such as "elu". Where the trainer allows one after the
            last layer, it follows a comma: "relu,tanh" or "elu,none".
        config: The trainer's own YAML. In a folder, it is found by itself.
        robot: An MJCF or URDF file. The policy takes and gives joints in its order.
        encoder: The ONNX file behind an observation `from = "encoder"`. The default is encoder.onnx beside the source.
        trust: Allows loading a TorchScript file, which runs its code.

    Raises:
        InputError: An argument or the spec is wrong, or a spec is needed.
        InvalidModelError: The original is damaged or faulty, or cannot be adopted faithfully.
    """
    path = checked_destination(out, "onnx")
    options: dict[str, Any] = {"config": config, "robot": robot, "encoder": encoder, "trust": trust}
    options |= {"vec_normalize": vec_normalize, "activation": activation}
    return pipeline.adopt(*read_sources(source, spec, **options), path)


def read_sources(
    source: Any,
    spec: SpecSource | None = None,
    *,
    vec_normalize: Any = None,
    activation: str | None = None,
    config: PathLike | None = None,
    robot: PathLike | None = None,
    encoder: PathLike | None = None,
    trust: bool = False,
) -> tuple[Original, Given]:
    """Reads all that `adopt` was passed."""
    source, found = Path(source) if isinstance(source, str | os.PathLike) else source, None
    if isinstance(source, Path) and folder.is_trainers_folder(source):
        source, found = folder.network_in(source), None if config else folder.config_in(source)
    given = _given(spec, config, found, robot)
    options = ReadOptions(spec=functools.partial(given.alone, "obs"), trust=trust, activation=activation)
    original = _original(source, given.spec, options, vec_normalize)

    stated = [
        each for layer in (given.spec, given.config and given.config.spec) if layer for each in layer.observations
    ]
    if not any(each.from_ == ENCODER for each in stated):
        if encoder:
            raise InputError(
                "--encoder needs a spec with an observation from = 'encoder', to say where its output goes."
            )
        return pipeline.prepared(original), given
    if not (encoder or isinstance(source, Path)):
        raise InputError("An observation is from = 'encoder'. Pass that ONNX file as encoder.")
    first = read_original(Path(encoder or source.with_name(folder.ENCODER_FILE)), ReadOptions())
    return pipeline.prepared(with_encoder(original, first, given.alone(original.model.graph.input[0].name))), given


def _given(spec: SpecSource | None, named: PathLike | None, found: Path | None, model: PathLike | None) -> Given:
    """`named` is a config that the user passed, and `found` one that lay in the folder."""
    parsed, robot = None if spec is None else read_spec(spec), None
    if model:
        require_extra("mujoco", "Reading a robot's model")
        from rlserve.robots.model import read_robot

        robot = read_robot(Path(model))
    path = Path(named) if named else found
    config = read_config(path, robot) if path else None
    if path and config is None:
        if named:
            raise InputError(f"{unknown_format(path)} Describe the policy in a spec.")
        return Given(parsed, None, robot, [f"{unknown_format(path)} It was not used."])
    return Given(parsed, config, robot, [f"Read {found}."] if found else [])


def _original(source: Any, spec: Spec | None, options: ReadOptions, vec_normalize: Any) -> Original:
    if _is_a(source, "stable_baselines3.common.base_class", "BaseAlgorithm"):
        from rlserve.stable_baselines.models import read_model

        options.check_use(None)
        return read_model(source, vec_normalize, spec)
    if vec_normalize is not None:
        if not isinstance(vec_normalize, str | os.PathLike):
            raise InputError("vec_normalize goes with a Stable-Baselines3 model. For its .zip, pass a file's path.")
        options = dataclasses.replace(options, vec_normalize=Path(vec_normalize))
    if isinstance(source, bytes | bytearray | memoryview | Path):
        return read_original(source if isinstance(source, Path) else bytes(source), options)
    options.check_use(None)
    if not _is_a(source, "torch.nn", "Module"):
        raise InputError(
            f"Cannot adopt a {type(source).__name__}. Pass a file's path, a Stable-Baselines3 model or a "
            "torch.nn.Module. A TensorFlow or Keras model goes to rlserve.export."
        )
    if options.spec() == Spec() and spec is None:
        raise InputError("A torch.nn.Module needs a spec, which says what its inputs and outputs mean.")
    from rlserve_exporters.adoption.read.torch_module import read_module

    return read_module(source, options.spec())


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without importing the module. If the value has that type, the module is already imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
