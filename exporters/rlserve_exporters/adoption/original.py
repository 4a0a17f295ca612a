"""The policy that is to be adopted, and what is known about it before any spec is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.robot import Robot
from rlserve_exporters.verification.trajectory import TOLERANCE
from rlserve_runtime.acting.policy import Policy
from rlserve_runtime.format.spec import ObservationSpec, Spec
from rlserve_runtime.format.versions import UNKNOWN_TRAINER_VERSION
from rlserve_runtime.support.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Family:
    """What the tool that wrote a graph says about it, or else what tracing the graph shows.

    Attributes:
        title: The tool's display name. It is None if no tool is recognised, and the graph then needs a spec.
        spec: The base spec, which the user's spec overrides.
        source: The manifest's `source` field.
        notes: Messages for the user about how the graph was interpreted.
        typical: The mean and stddev of inputs by name, used to generate test inputs.
        learnt_normalizers: The observations whose `mean` and `stddev` were learned in training.
        lacks_actions: Whether the tool's files do not describe their output, and so also need a spec.
        as_config: Describes the policy for a robot, if the file itself holds its trainer's config.
        finish: Takes the merged spec, adds the processing that the tool's own runtime would apply, and returns it
            with notes. It raises `InputError` if the spec leaves out something that the file states.
    """

    title: str | None
    spec: Spec
    source: Mapping[str, Any] = field(default_factory=dict)
    trainer_version: str = UNKNOWN_TRAINER_VERSION
    notes: tuple[str, ...] = ()
    typical: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    learnt_normalizers: tuple[ObservationSpec, ...] = ()
    lacks_actions: bool = False
    as_config: Callable[[Robot], Config] | None = None
    finish: Callable[[Spec], tuple[Spec, list[str]]] = lambda spec: (spec, [])

    @property
    def needs_spec(self) -> bool:
        return self.title is None or self.lacks_actions


@dataclass(frozen=True, kw_only=True)
class Original:
    """An ONNX graph that onnxruntime can load.

    Attributes:
        name: The model's name in messages.
        files: The files that it was read from. They must never be overwritten.
        changes: The changes that were already made while reading it.
        family: Describes the graph, if its container (such as an archive) has more information than the graph.
        framework_run: Runs the model in its source framework, with the graph's input and output names.
        framework_tolerance: How far that may be from the graph, relative to an output's magnitude.
        weights: Those that were set aside from a large model, which then only names them.
        in_float16: The graph as it was, if `model` is that widened to float32.
        final_check: Raises unless the finished policy acts as the framework's own prediction call does.
    """

    name: str
    model: onnx.ModelProto
    files: tuple[Path, ...] = ()
    changes: tuple[str, ...] = ()
    family: Callable[[Probe], Family] | None = None
    framework_run: Callable[[Mapping[str, Array]], Mapping[str, Array]] | None = None
    framework_tolerance: float = TOLERANCE
    weights: Mapping[str, Array] = field(default_factory=dict)
    in_float16: onnx.ModelProto | None = None
    final_check: Callable[[Policy], None] | None = None
