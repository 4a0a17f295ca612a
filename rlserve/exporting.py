"""`rlserve.export`: turns a training run, or a user's own model, into a policy file."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from rlserve.logs import training_sample
from rlserve.training.checkpoints.run_folder import find_checkpoint
from rlserve_exporters.description.annotation import annotate
from rlserve_exporters.destination import Format, checked_destination
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.spec import Spec, SpecSource, read_spec
from rlserve_runtime.support.extras import prepare_tensorflow


def export(
    source: Any,
    out: str | os.PathLike[str],
    spec: SpecSource | None = None,
    *,
    format: Format = "onnx",
    checkpoint: Any = None,
    unwrap: bool = False,
) -> Path:
    """Writes a policy file, after verifying that it acts as the TensorFlow policy does. Returns its path.

    Args:
        source: A run's folder, one of its checkpoints, a `.keras` file, or a Keras 3 model, tf.Module or function.
        spec: A TOML or JSON file, or a dict. A run needs none, and takes labels and units from it.
            For your own model it says what the inputs and outputs mean.
        format: "onnx" for one file, or "savedmodel" for a folder.
        checkpoint: For a run: "last" (the default), "best" or a step number. For your own model: the
            `rlserve.Checkpoint` that holds it, whose trainer and version the file will carry.
        unwrap: Fold the standard wrappers that a run was trained under into the file.

    Raises:
        InputError: An argument or the spec is wrong.
        InvalidModelError: The checkpoint is damaged, or the model cannot be exported faithfully.
    """
    path = checked_destination(out, format)
    parsed = None if spec is None else read_spec(spec)
    source = Path(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(source, Path) and source.suffix != ".keras":
        prefix = find_checkpoint(source, checkpoint)
        if prefix.name == "ckpt-0" and source.is_dir() and checkpoint != 0:
            raise InputError(f"{source} is untrained. Go on with --resume, or name {prefix} to export it as it is.")
        prepare_tensorflow("Exporting", "tensorflow", "tf2onnx")
        from rlserve.training.checkpoints.stored_run import learnt_decisions, restore_network

        step, blueprint = restore_network(prefix, unwrapped=unwrap)
        source_keys = {**blueprint.source, **training_sample.source_entry(learnt_decisions(prefix)["hash"])}
        blueprint = dataclasses.replace(blueprint, source=source_keys)
        blueprint = annotate(blueprint, parsed) if parsed else blueprint
    elif unwrap:
        raise InputError("Only a training run knows its wrappers. For your own model, say what they do in the spec.")
    else:
        step, blueprint = _describe_model(source, parsed, checkpoint)
    from rlserve_exporters.from_tensorflow.export import export_network

    export_network(step, blueprint, path, format)
    return path


def _describe_model(model: Any, spec: Spec | None, checkpoint: Any) -> tuple[Any, Any]:
    if not (callable(model) or isinstance(model, Path)):
        raise InputError(
            f"Cannot export a {type(model).__name__}. Pass a run's folder, or a model that can be called "
            "on one batch; an rlserve.Checkpoint that holds the model goes in checkpoint=."
        )
    if spec is None:
        raise InputError("Your own model needs a spec, which says what its inputs and outputs mean.")
    prepare_tensorflow("Exporting", "tensorflow", "tf2onnx")
    from rlserve.training.checkpoints.checkpoint import Checkpoint
    from rlserve_exporters.from_tensorflow.user_model import describe, load_keras

    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        raise InputError("With your own model, checkpoint= takes the rlserve.Checkpoint that holds it.")
    step, blueprint = describe(load_keras(model) if isinstance(model, Path) else model, spec)
    if checkpoint is not None:
        trainer, version = checkpoint.trained_by
        blueprint = dataclasses.replace(blueprint, source={"trainer": trainer}, trainer_version=version)
    return step, blueprint
