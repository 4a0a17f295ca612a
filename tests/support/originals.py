"""Other tools' policies: the real ones beside the checkout, and small made-up graphs."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

import rlserve
from tests.support.cli import ROOT
from tests.support.needs import need

SHARED = ROOT.parent / "shared/policies"
SPECS = ROOT / "tests/exporters/adoption/specs"

_FOLDER = tempfile.TemporaryDirectory()


def shared(name):
    need(SHARED.is_dir(), "Other tools' policy files are not in ../shared/policies.")
    return SHARED / name


def graph(text, opset=17, **weights):
    """A model from ONNX's text form. A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        value = (0.5 * rng.standard_normal(given)).astype(np.float32) if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def weight(model, name):
    return onnx.numpy_helper.to_array(next(each for each in model.graph.initializer if each.name == name))


def plain_session(model, inner=()):
    """A function from inputs to outputs by name, in onnxruntime alone. `inner` tensors become outputs too."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(copy.SerializeToString(), options)
    names = [each.name for each in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


@functools.cache
def adopted(name):
    """One of the published policies, adopted once for the process, with its spec if it needs one."""
    spec = (SPECS / name).with_suffix(".toml")
    out = Path(_FOLDER.name, f"{name.replace('/', '_')}.onnx")
    return rlserve.adopt(shared(name), out, spec if spec.exists() else None)
