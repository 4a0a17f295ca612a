"""Runs the original model with a numpy sampler. The adopted policy is compared with its results."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx

from rlserve_exporters.adoption.analyse import faults
from rlserve_exporters.adoption.analyse.probe import RunError, runner
from rlserve_exporters.adoption.original import Original
from rlserve_exporters.adoption.precision import HALF_TOLERANCE
from rlserve_exporters.adoption.spec.resolve import ResolvedSpec
from rlserve_exporters.description import after_sampling, io_ops
from rlserve_exporters.description.ops import NUMPY
from rlserve_exporters.sampling.numpy import sample
from rlserve_exporters.verification.trajectory import TOLERANCE
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.manifest import MASK
from rlserve_runtime.support.arrays import Array

_FORBIDDING = 1e4  # A logit of this magnitude acts as a mask, so it is left out when the tolerance is scaled.


def check_conversion(model: str, output: str, converted: Array, expected: Array, tolerance: float = TOLERANCE) -> None:
    """Raises unless a converted output matches the output of the model's own framework."""
    if gap := _gap_beyond(tolerance, converted, expected):
        advice = "Look for Python branches on a tensor's value, or for state that the model keeps between calls."
        if tolerance > TOLERANCE:
            advice = "Its quantisation is too coarse. Convert it again in float32."
        raise InvalidModelError(
            f"{model} does not convert faithfully to ONNX: its output {output!r} is off by {gap:.3g}. Nothing was "
            f"written. {advice}"
        )


def _gap_beyond(tolerance: float, actual: Array, expected: Array) -> float:
    """Returns the largest difference that exceeds the tolerance, or 0."""
    actual, expected = actual.astype(float).ravel(), expected.astype(float).ravel()
    magnitude = np.abs(expected[np.abs(expected) < _FORBIDDING]).max(initial=1)
    wrong = ~np.isclose(actual, expected, rtol=tolerance, atol=tolerance * magnitude, equal_nan=True)
    return float(np.abs(actual[wrong] - expected[wrong]).max(initial=0))


class Oracle:
    """A `trajectory.SourcePolicy` that runs the original graph, at its own opset and batch size."""

    def __init__(self, original: Original, plan: ResolvedSpec) -> None:
        self._original, self._plan, self._probe = original, plan, plan.probe
        claimed = [name for each in plan.recovered.values() for name in each.tensors]
        self._tensors = list(dict.fromkeys([*plan.tensors, *claimed]))
        self._run = plan.probe.runner([*self._tensors, *(plan.probe.outputs if original.framework_run else ())])
        self._last_run: tuple[list[bytes], dict[str, Array]] = [], {}
        self._check_float16 = self._float16_check(original.in_float16) if original.in_float16 else None

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        plan = self._plan
        with np.errstate(all="ignore"):  # `trajectory.record` reports any output that is not finite.
            theirs, kept = plan.model_inputs(NUMPY, inputs)
            # Verification often changes only the sampler's noise, and the network need not run again for that.
            if (key := [each.tobytes() for each in theirs.values()]) != self._last_run[0]:
                self._last_run = key, self._run_rows(theirs)
            results = {name: each.copy() for name, each in self._last_run[1].items()}
            self._check_what_was_recovered(results, inputs)
            network = io_ops.network_outputs(NUMPY, plan.inputs, plan.outputs, inputs, results)
            sampled = sample(plan.blueprint.heads, network, inputs)
            outputs = kept | network | after_sampling.finish(NUMPY, plan.blueprint, inputs, sampled)
        names = plan.blueprint.manifest().outputs | plan.blueprint.all_extras
        return {name: np.ascontiguousarray(outputs[name]) for name in names}  # An engine binds the state as it is.

    def _run_rows(self, theirs: Mapping[str, Array]) -> dict[str, Array]:
        probe, count = self._probe, len(next(iter(theirs.values())))
        parts = []
        for start in range(0, count, probe.rows):
            rows = np.arange(start, start + probe.rows) % count
            feeds = probe.examples | {name: self._laid_out(name, value[rows]) for name, value in theirs.items()}
            parts.append(self._run_once(feeds))
        return {name: np.concatenate([self._by_row(name, p[name]) for p in parts])[:count] for name in self._tensors}

    def _laid_out(self, name: str, rows: Array) -> Array:
        example = self._probe.examples[name]
        rows = rows.reshape(len(rows), *self._probe.row_shape(name))
        return np.array(
            np.moveaxis(rows, 0, self._probe.batch_axis(example.shape) or 0).reshape(example.shape), example.dtype
        )

    def _by_row(self, name: str, value: Array) -> Array:
        axis = self._probe.batch_axis(value.shape)
        return np.broadcast_to(value, (self._probe.rows, *value.shape)) if axis is None else np.moveaxis(value, axis, 0)

    def _run_once(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        try:
            results = self._run(feeds)
            own = {name: value for name, value in feeds.items() if name not in self._probe.lifted}
            framework_run = self._original.framework_run(own) if self._original.framework_run else {}
        except RunError as error:
            raise InvalidModelError(
                f"{self._original.name} failed on made-up observations: {error} "
                "If it takes only certain values, give the observation's low and high, or its sizes, in a spec."
            ) from error
        for name, expected in framework_run.items():
            if name in results and not self._probe.is_random(name):
                check_conversion(self._original.name, name, results[name], expected, self._original.framework_tolerance)
        for name in (name for name in self._plan.tensors if np.isnan(results[name]).any()):
            raise InvalidModelError(faults.why_nan(self._probe, feeds, name, self._original.name))
        if self._check_float16:
            self._check_float16(own, results)
        return results

    def _float16_check(self, model: onnx.ModelProto) -> Callable[[Mapping[str, Array], Mapping[str, Array]], None]:
        """Returns a function that raises unless the original's own graph agrees with the widened one's results."""
        probe, made = self._probe, {name for node in model.graph.node for name in node.output}
        names = made.intersection(self._tensors)
        names = {name for name in names if probe.values[name].dtype.kind == "f" and not probe.is_random(name)}
        dtypes = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input}
        run = runner(model, sorted(names)) if names else lambda feeds: {}

        def check(feeds: Mapping[str, Array], results: Mapping[str, Array]) -> None:
            for name, expected in run({key: feeds[key].astype(dtype) for key, dtype in dtypes.items()}).items():
                if gap := _gap_beyond(HALF_TOLERANCE, results[name], expected):
                    raise InvalidModelError(
                        f"{self._original.name} is too coarse: float16 moves its {name!r} by {gap:.3g}, which is "
                        f"over {HALF_TOLERANCE:.0%} of its size. Nothing was written. Export it again in float32."
                    )

        return check

    def _check_what_was_recovered(self, results: Mapping[str, Array], inputs: Mapping[str, Array]) -> None:
        for position, recovered in self._plan.recovered.items():
            action = self._plan.blueprint.heads[position].action
            mask = inputs[MASK + action.tensor] if recovered.spec.mask else np.ones((1, action.choices))
            values = {name: results[name].reshape(len(results[name]), -1) for name in recovered.tensors}
            if not recovered.holds(values, mask):
                raise InvalidModelError(
                    f"The output {recovered.tensors[0]!r} of {self._original.name} does not follow from the parameters "
                    "that were traced behind it. Nothing was written. The graph may not obey its mask, or may change "
                    "the choice afterwards. Export the distribution's parameters as outputs."
                )
