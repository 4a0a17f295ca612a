"""The policy that is to be adopted, and what is known about it before any spec is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_runtime.acting.policy import Policy
from rlserve_runtime.format.spec import ObservationSpec, Spec
from rlserve_runtime.format.versions import UNKNOWN_TRAINER_VERSION
from rlserve_runtime.support.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Family:
    """What the tool that wrote a graph says about it, or else what tracing the graph shows.

    Attributes:
        title: The tool's name for people, or None if it is not recognised. Then the graph needs a spec.
        spec: A user's spec is laid over this one.
        source: For the manifest.
        notes: What a user should know of how the graph was read.
        typical: The mean and stddev of its inputs by name, to choose test inputs by.
        learnt_normalizers: The observations whose `mean` and `stddev` training made.
        lacks_actions: Its files do not say what their output means, so they need a spec too.
        finish: Takes the spec with the user's laid over it. It adds what the tool's own host would do with those
            entries, or raises `InputError` if they leave out something that the file states. It returns notes too.
    """

    title: str | None
    spec: Spec
    source: Mapping[str, Any] = field(default_factory=dict)
    trainer_version: str = UNKNOWN_TRAINER_VERSION
    notes: tuple[str, ...] = ()
    typical: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    learnt_normalizers: tuple[ObservationSpec, ...] = ()
    lacks_actions: bool = False
    finish: Callable[[Spec], tuple[Spec, list[str]]] = lambda spec: (spec, [])

    @property
    def needs_spec(self) -> bool:
        return self.title is None or self.lacks_actions


@dataclass(frozen=True, kw_only=True)
class Original:
    """An ONNX graph that onnxruntime can load.

    Attributes:
        name: What messages call it.
        files: Those that it was read from, which must never be written.
        changes: What reading it has already changed.
        family: Describes the graph, where its container says more than the graph does.
        framework_run: The framework that the graph was converted from, with the graph's input and output names.
        final_check: Raises unless the finished policy acts as the framework's own prediction call does.
    """

    name: str
    model: onnx.ModelProto
    files: tuple[Path, ...] = ()
    changes: tuple[str, ...] = ()
    family: Callable[[Probe], Family] | None = None
    framework_run: Callable[[Mapping[str, Array]], Mapping[str, Array]] | None = None
    final_check: Callable[[Policy], None] | None = None
