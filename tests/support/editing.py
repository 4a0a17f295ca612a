"""Makes altered copies of an ONNX policy, with or without a checksum that fits."""

import hashlib
import json

import onnx


def edited(path, out, *, manifest=None, graph=None, reseal=True):
    model = onnx.load(path)
    entry = next(entry for entry in model.metadata_props if entry.key == "rlserve.manifest")
    document = json.loads(entry.value)
    if manifest:
        manifest(document)
    if graph:
        graph(model.graph)
    if reseal:
        entry.value = json.dumps(document | {"sha256": "0" * 64})
        document["sha256"] = hashlib.sha256(model.SerializeToString()).hexdigest()
    entry.value = json.dumps(document)
    out.write_bytes(model.SerializeToString())
    return out


def nudge_largest_weight(graph):
    tensor = max(graph.initializer, key=lambda each: len(each.raw_data))
    values = onnx.numpy_helper.to_array(tensor).copy()
    values.flat[0] += 1.0
    tensor.raw_data = values.tobytes()
