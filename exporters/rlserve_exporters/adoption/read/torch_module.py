"""Exports a PyTorch module to ONNX at batch size 1, and keeps the module to check the result."""

import contextlib
import dataclasses
import functools
import inspect
import io
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from onnx import helper

from rlserve_exporters.adoption.analyse.probe import RunError
from rlserve_exporters.adoption.oracle import check_conversion
from rlserve_exporters.adoption.original import Family, Original
from rlserve_exporters.adoption.read.onnx_file import read_onnx
from rlserve_exporters.description import io_map, io_ops
from rlserve_exporters.description.ops import NUMPY
from rlserve_exporters.onnx_graph.write import OPSET
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.manifest import OBSERVATION, STATE
from rlserve_runtime.format.processing import StateSpec
from rlserve_runtime.format.spec import Spec
from rlserve_runtime.support.arrays import Array

Step = Callable[[dict[str, Any]], dict[str, Any]]
"""A function from a module's input tensors, by name, to its outputs."""

_BUFFER, _NEXT = "buffer.", "next."


def read_module(module: torch.nn.Module, spec: Spec) -> Original:
    """Exports a module. The spec's sources name the arguments of `forward`, or the keys of its one dict argument."""
    if spec.noise:
        raise InputError("A module needs no `noise` in its spec. Have it draw its own, or return the parameters.")
    examples = _examples(spec)
    default_name = next((each.source for each in spec.actions if each.source), "action")
    parameters = _parameters(module)

    def step_through(form: Callable[[dict[str, Any]], Any]) -> Step:
        return lambda tensors: _named(form(tensors), default_name)

    steps = [step_through(module)]
    if examples.keys() <= set(parameters):
        steps.insert(0, step_through(lambda tensors: module(**tensors)))
    elif len(examples) == 1:
        steps.insert(0, step_through(lambda tensors: module(*tensors.values())))
    failures = []
    for step in steps:
        try:
            buffers = _changing_buffers(module, step, examples)
        except RunError as error:
            failures.append(error)
            continue
        starts = {key: _buffer(module, key).detach().cpu().numpy()[None].copy() for key in buffers}
        step = _with_buffers_as_state(module, step, buffers)
        examples |= {_BUFFER + key: value for key, value in starts.items()}
        original = exported(module, step, examples, f"The {type(module).__name__}", buffers)
        state = tuple(
            StateSpec(
                name=key,
                source=(_BUFFER + key,),
                next=(_NEXT + key,),
                initial=tuple(map(float, value.ravel())) if value.any() else None,
            )
            for key, value in starts.items()
        )
        family = Family(title="PyTorch", spec=Spec(state=state), source={"trainer": "pytorch"})
        return dataclasses.replace(original, family=lambda probe, family=family: family)  # type: ignore[misc]
    given = ", ".join(f"{key}: {each.dtype} {list(each.shape)}" for key, each in examples.items())
    raise InvalidModelError(
        f"The module failed on the inputs that the spec describes ({given}): {failures[0]} "
        f"Its forward takes: {', '.join(parameters)}."
    ) from failures[0]


def _changing_buffers(module: torch.nn.Module, step: Step, examples: Mapping[str, Array]) -> list[str]:
    """Returns the buffers that a call writes to. Float inputs are random, since zeros may change nothing."""
    before = {key: each.clone() for key, each in module.named_buffers()}
    changed: list[str] = []

    def watched(tensors: dict[str, Any]) -> dict[str, Any]:
        results = step(tensors)
        changed.extend(key for key, each in module.named_buffers() if not torch.equal(each, before[key]))
        return results

    rng = np.random.default_rng(0)
    drawn = {key: np.array(rng.random(x.shape), x.dtype) for key, x in examples.items() if x.dtype.kind == "f"}
    _call(module, watched, {**examples, **drawn}, before)
    return changed


def _with_buffers_as_state(module: torch.nn.Module, step: Step, buffers: Collection[str]) -> Step:
    """Returns a step that takes each buffer as an input with a batch axis, and gives its next value."""

    def stepped(tensors: dict[str, Any]) -> dict[str, Any]:
        for key in buffers:
            owner, attribute = _owner(module, key)
            if isinstance(owner, torch.jit.ScriptModule):  # A trace does not see an assignment to its attributes.
                getattr(owner, attribute).copy_(tensors[_BUFFER + key][0])
            else:
                setattr(owner, attribute, tensors[_BUFFER + key][0].clone())
        results = step({key: value for key, value in tensors.items() if not key.startswith(_BUFFER)})
        results |= {_NEXT + key: _buffer(module, key)[None] for key in buffers}
        return {key: value.clone() for key, value in results.items()}  # The buffers are about to be put back.

    return stepped if buffers else step


def _owner(module: torch.nn.Module, key: str) -> tuple[Any, str]:
    *path, attribute = key.split(".")
    return functools.reduce(getattr, path, module), attribute


def _buffer(module: torch.nn.Module, key: str) -> Any:
    return getattr(*_owner(module, key))


def exported(
    module: torch.nn.Module, step: Step, examples: Mapping[str, Array], name: str, state: Collection[str] = ()
) -> Original:
    """`state` names the buffers that the step may change."""
    outputs = list(_call(module, step, examples, state))
    # ONNX has one namespace for inputs and outputs.
    names = [f"{key}_out" if key in examples else key for key in outputs]

    class Flat(torch.nn.Module):
        def __init__(self, owned: torch.nn.Module) -> None:
            super().__init__()
            self.module = owned

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(each.clone() for each in step(dict(zip(examples, tensors, strict=True))).values())

    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    file: Any = io.BytesIO()
    arguments = tuple(_tensors(module, examples).values())
    try:
        with evaluating(module, state), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns about what a trace may miss. Verification checks for that.
            # A trace must own the TorchScript that it calls, but cannot own a module that has backward hooks.
            owned = module if scripted else torch.nn.ParameterList(module.parameters())
            trace: Any = torch.jit.trace(Flat(owned).eval(), arguments, check_trace=False)  # type: ignore[no-untyped-call]
            torch.onnx.export(
                trace if scripted else Flat(module).eval(),
                arguments,
                file,
                input_names=list(examples),
                output_names=names,
                opset_version=OPSET,
                dynamo=False,
            )
    except Exception as error:  # The exporter, and the user's code, can raise anything.
        raise InvalidModelError(f"{name} cannot be exported to ONNX: {str(error)[:500]}") from error

    def replay(tensors: dict[str, Any]) -> dict[str, Any]:
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return dict(zip(names, trace(*tensors.values()), strict=True))

    def framework_run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Runs the module and compares it with its trace. The trace, unlike ONNX, draws the same random numbers."""
        results = dict(zip(names, _call(module, step, {**examples, **feeds}, state).values(), strict=True))
        for key, traced in _call(module, replay, {**examples, **feeds}, state).items():
            check_conversion(name, key, traced, results[key])
        return results

    model = read_onnx(file.getvalue(), name).model
    _restore_unused_inputs(model, examples)
    return Original(name=name, model=model, framework_run=framework_run)


@contextlib.contextmanager
def evaluating(module: torch.nn.Module, state: Collection[str] = ()) -> Iterator[None]:
    """Puts the module in eval mode. Afterwards it restores its modes, its buffers and PyTorch's random state.

    Args:
        state: The buffers that may change. A change in any other is an error.
    """
    modes = {part: part.training for part in module.modules()}
    buffers = [(key, each, each.clone()) for key, each in module.named_buffers()]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # ONNX has no op for the fused attention layers.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module.eval()
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for part, mode in modes.items():
            part.training = mode
        changed = [key for key, _, before in buffers if not torch.equal(_buffer(module, key), before)]
        for key, buffer, before in buffers if changed or state else ():
            setattr(*_owner(module, key), buffer.copy_(before))
    if changed := [key for key in changed if key not in state]:
        raise InvalidModelError(
            f"The module changes its buffers {', '.join(changed)} in only some calls, so an export would freeze them. "
            "Pass that state in and out of forward, and list it under [[state]] in the spec."
        )


def _parameters(module: torch.nn.Module) -> list[str]:
    """Returns the parameter names of `forward`. TorchScript has a schema, starting with self, and no signature."""
    if schema := getattr(module.forward, "schema", None):
        return [each.name for each in schema.arguments[1:]]
    return list(inspect.signature(module.forward).parameters)


def _restore_unused_inputs(model: Any, examples: Mapping[str, Array]) -> None:
    """Adds back the unused inputs that the exporter dropped, since the spec names them."""

    for key in [key for key in examples if key not in {value.name for value in model.graph.input}]:
        element = helper.np_dtype_to_tensor_dtype(examples[key].dtype)
        model.graph.input.append(helper.make_tensor_value_info(key, element, examples[key].shape))


def _examples(spec: Spec) -> dict[str, Array]:
    """Returns one row for each input, in the shape that the spec gives it."""
    plan = io_map.plan_inputs(spec, {})
    ours = {OBSERVATION + each.tensor: np.zeros((1, *each.shape), each.tensor_type.dtype) for each in plan.observations}
    ours |= {STATE + each.tensor: np.zeros((1, *each.shape), np.float32) for each in plan.state}
    ours |= {
        OBSERVATION + each.tensor: np.eye(1, 4, dtype="f") for each in plan.observations if each.signal == "base_quat"
    }
    theirs, _ = io_ops.model_inputs(NUMPY, plan, ours, {})
    theirs = {key: value.astype(np.int64) if value.dtype == np.int32 else value for key, value in theirs.items()}
    for mask in dict.fromkeys(each.mask for each in spec.actions if each.mask):
        count = sum(sum(each.sizes or ()) for each in spec.actions if each.mask == mask)
        theirs[mask] = np.ones((1, count), np.bool_)
    return theirs | {key: np.full(1, value, np.float32) for key, value in spec.constants.items()}


def _tensors(module: torch.nn.Module, arrays: Mapping[str, Array]) -> dict[str, Any]:
    device = next((each.device for each in module.parameters()), "cpu")
    return {key: torch.tensor(value, device=device) for key, value in arrays.items()}


def _call(
    module: torch.nn.Module, step: Step, arrays: Mapping[str, Array], state: Collection[str] = ()
) -> dict[str, Array]:
    with evaluating(module, state):
        try:
            results = step(_tensors(module, arrays))
        except Exception as error:  # The user's code can raise anything.
            raise RunError(f"{type(error).__name__}: {error}.") from error
    return {key: value.detach().cpu().numpy() for key, value in results.items()}


def _named(result: Any, default_name: str) -> dict[str, Any]:
    """Names the outputs: a dict's by their keys, and a (nested) tuple's as `output_0`, `output_1` and so on."""

    def leaves(value: Any) -> list[Any]:
        return [leaf for each in value for leaf in leaves(each)] if isinstance(value, tuple | list) else [value]

    if isinstance(result, tuple | list):
        result = {f"output_{i}": leaf for i, leaf in enumerate(leaves(result))}
    tensors = result if isinstance(result, Mapping) else {default_name: result}
    named = {str(key): value for key, value in tensors.items() if isinstance(value, torch.Tensor)}
    if not named:
        raise TypeError(f"forward gave a {type(result).__name__}, but must give a tensor, or a dict or tuple of them")
    return named
