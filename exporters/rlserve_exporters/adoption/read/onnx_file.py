"""Reads another tool's ONNX file into one model that onnxruntime can load, or reports why it cannot."""

import graphlib
import os
import re
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from rlserve_exporters.adoption.original import Original
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.onnx_checks import check_graph
from rlserve_runtime.format.onnx_proto import IR_VERSION, readers, stored_tensors, subgraphs
from rlserve_runtime.format.policy_file import MANIFEST_KEY, refuse_placeholder
from rlserve_runtime.support import limits


def read_onnx(data: bytes, name: str, path: Path | None = None) -> Original:
    """Reads a model, and any external weights from beside `path`."""
    model = _parse(data, name)
    check_graph(model, name)
    changes = []
    weight_files = _inline_weights(model, name, path)
    if weight_files:
        changes.append(f"Inlined the weights from {', '.join(each.name for each in weight_files)}.")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    # onnx writes newer IR versions than onnxruntime reads. They only add types that no policy uses.
    model.ir_version = min(max(model.ir_version, 4), IR_VERSION)
    graph = model.graph
    _sort_nodes(graph, name)
    weights = {tensor.name for tensor in graph.initializer}
    # Old exporters also list the weights as inputs.
    _keep(graph.input, [value for value in graph.input if value.name not in weights])
    made = weights | {value.name for value in graph.input} | {each for node in graph.node for each in node.output}
    if dangling := [value.name for value in graph.output if value.name not in made]:
        _keep(graph.output, [value for value in graph.output if value.name in made])
        changes.append(f"Dropped outputs that no node produces: {', '.join(dangling)}.")
    if any(node.doc_string or node.metadata_props for node in graph.node):
        changes.append("Dropped the nodes' notes, where exporters leave the author's stack traces and paths.")
    _refuse_unknown_ops(model, name)
    files = (path, *weight_files) if path else ()
    return Original(name=name, model=model, files=files, changes=tuple(changes))


def _sort_nodes(graph: onnx.GraphProto, name: str) -> None:
    """Sorts the nodes topologically. ONNX requires that order, but some converters and onnxruntime ignore it."""
    for body in (body for node in graph.node for body in subgraphs(node)):
        _sort_nodes(body, name)
    positions = {tensor: index for index, node in enumerate(graph.node) for tensor in node.output if tensor}
    needs = {
        index: {positions[tensor] for reader in readers(node) for tensor in reader.input if tensor in positions}
        for index, node in enumerate(graph.node)
    }
    if any(max(earlier, default=-1) >= index for index, earlier in needs.items()):
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError:
            raise InvalidModelError(f"{name} is damaged: its nodes read one another in a circle.") from None
        _keep(graph.node, list(onnx.GraphProto(node=[graph.node[index] for index in order]).node))


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    refuse_placeholder(data, name)
    limits.MODEL.check(len(data), name, InvalidModelError)
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        if data.startswith(b"\x08"):
            raise InvalidModelError(
                f"{name} is truncated or damaged: its {len(data):,} bytes are not a complete model."
            )
        raise InvalidModelError(f"{name} is not an ONNX file: it begins with {data[:16]!r}. Export it as ONNX first.")
    if any(entry.key == MANIFEST_KEY for entry in model.metadata_props):
        raise InputError(f"{name} is already an rlserve policy. Load it as it is, or adopt its original again.")
    return model


def _inline_weights(model: onnx.ModelProto, name: str, path: Path | None) -> list[Path]:
    outside = [tensor for tensor in stored_tensors(model) if external_data_helper.uses_external_data(tensor)]
    places = sorted({entry.value for tensor in outside for entry in tensor.external_data if entry.key == "location"})
    for place in places:
        if Path(place).is_absolute() or ".." in Path(place).parts:
            raise InvalidModelError(
                f"{name} keeps its weights in {place!r}, outside its own folder, where rlserve does not read. "
                "Save it again with its weights inside it, or beside it."
            )
        if path is None or not os.path.isfile(path.parent / place):  # noqa: PTH113 (Path.is_file raises for a long name)
            raise InvalidModelError(
                f"{name} keeps its weights in {place!r}, which is not beside it. Copy that file there, under that name."
            )
    if path is None or not places:
        return []
    # Many tensors may each refer to an entire file, so the limit applies to the sum of their sizes.
    sizes = {place: (path.parent / place).stat().st_size for place in places}
    claims = [{entry.key: entry.value for entry in tensor.external_data} for tensor in outside]
    total = sum(_claimed_bytes(claim, sizes) for claim in claims)
    limits.MODEL.check(total, f"{name}, with its weights,", InvalidModelError)
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InvalidModelError(f"{name} cannot read its weights from {', '.join(places)}: {error}") from None
    return [path.parent / place for place in places]


def _claimed_bytes(claim: dict[str, str], sizes: dict[str, int]) -> int:
    whole = sizes.get(claim.get("location", ""), 0)
    return min(int(claim["length"]), whole) if re.fullmatch("[1-9][0-9]{0,18}", claim.get("length", "")) else whole


def _refuse_unknown_ops(model: onnx.ModelProto, name: str) -> None:
    nodes = [reader for node in model.graph.node for reader in readers(node)]
    foreign = [node for node in nodes if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type)]
    if unknown := sorted({f"{node.domain}.{node.op_type}".lstrip(".") for node in foreign}):
        raise InvalidModelError(
            f"{name} uses ops that standard ONNX lacks: {', '.join(unknown)}. "
            "Export it again without them, and before any optimiser or quantiser has rewritten it."
        )
    for node in nodes:
        node.domain = ""
    version = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=1)
    _keep(model.opset_import, [onnx.helper.make_opsetid("", version)])


def _keep(field: Any, items: list[Any]) -> None:
    del field[:]
    field.extend(items)
