"""Small inputs that ask for far too much, each with the words that must refuse it.

`python -m tests.limits.oversized` tries them all under caps on memory and processor time, and prints what each cost.
"""

import functools
import gzip
import io
import itertools
import json
import mmap
import resource
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import rlserve
from rlserve.logs.reading import read_log
from rlserve.logs.rewards import Rewards, read_rewards
from rlserve.logs.tally import Tally
from rlserve.training.config import PPOConfig, build_config
from tests.support.cli import ROOT
from tests.support.editing import edited

MEMORY, SECONDS = 2**31, 120
POLICY = ROOT / "tests/frozen/0.1.0/policy.onnx"


def _ints(*values):
    return f"Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> ()"


def _zeros(name, *shape):
    return f"{name}_shape = {_ints(*shape)}  {name} = ConstantOfShape ({name}_shape)  "


def _loop(body, trips="trips"):
    return f"""trips = Constant <value = int64 {{{2**62}}}> ()  yes = Constant <value = bool {{1}}> ()
    big = Loop ({trips}, yes, x) <body = round (int64 i, bool go, float[?, ?] h) => (bool on, float[?, ?] next)
    {{ on = Identity (go)  {body} }}>"""


# Each makes `big` from `x`, which is float[N, 4].
GRAPHS = {
    "400 MB of zeros": (_zeros("big", 10**8), "100,000,000 values"),
    "4 TB of zeros": (_zeros("big", 10**6, 10**6), "1,000,000,000,000 values"),
    "a computed shape": (f"s = Shape (x)  k = {_ints(10**5, 10**5)}  t = Mul (s, k)  big = Tile (x, t)", "of Tile"),
    "a shape from the observation": (
        f"""top = ReduceMax <keepdims = 0> (x)  size = Abs (top)  sign = Sign (size)  n = Cast <to = 7> (sign)
        k = {_ints(10**11)}  s = Mul (n, k)  big = Expand (top, s)""",
        "of Expand",
    ),
    "a broadcast": (_zeros("a", 10**5, 1) + _zeros("b", 10**5) + "big = Add (a, b)", "of Add"),
    "padding": (f"p = {_ints(0, 0, 0, 10**11)}  big = Pad (x, p)", "of Pad"),
    "a range": (
        "".join(f"{k} = Constant <value = float {{{v}}}> () " for k, v in (("a", 0), ("b", 1e11), ("c", 1)))
        + "big = Range (a, b, c)",
        "of Range",
    ),
    "forty doublings": (
        "d0 = Identity (x) "
        + " ".join(f"d{i + 1} = Concat <axis = 1> (d{i}, d{i})" for i in range(40))
        + " big = Identity (d40)",
        "of Concat",
    ),
    "many in a row": (
        _zeros("d0", 2**24) + " ".join(f"d{i + 1} = Neg (d{i})" for i in range(999)) + " big = Neg (d999)",
        "operations",
    ),
    "many at once": (
        _zeros("a", 2**24)
        + " ".join(f"d{i} = Neg (a)" for i in range(99))
        + f" big = Sum ({', '.join(f'd{i}' for i in range(99))})",
        "in memory at once",
    ),
    "a huge product": (_zeros("a", 8000, 8000) + "big = MatMul (a, a)", "operations"),
    "a huge kernel": (_zeros("a", 1, 1, 4000, 4000) + _zeros("w", 1, 1, 2000, 2000) + "big = Conv (a, w)", "operat"),
    "a loop of 2^62 rounds": (_loop("next = Neg (h)"), "rounds of loops"),
    "a loop without a count": (_loop("next = Neg (h)", '""'), "rounds of loops"),
    "a loop that doubles": (_loop("next = Concat <axis = 1> (h, h)"), "of Concat"),
    "a loop that fills a list": (
        f"""trips = Constant <value = int64 {{{2**62}}}> ()  none = SequenceEmpty ()  {_zeros("item", 2**20)}
        list = Loop (trips, "", none) <body = round (int64 i, bool go, seq(float[?]) some)
            => (bool on, seq(float[?]) more) {{ on = Identity (go)  more = SequenceInsert (some, item) }}>
        big = ConcatFromSequence <axis = 0> (list)""",
        "operations",
    ),
    "a shape from a list": (
        f"k = {_ints(10**11)}  list = SequenceConstruct (k)  s = ConcatFromSequence <axis = 0> (list)  "
        "big = ConstantOfShape (s)",
        "of ConstantOfShape",
    ),
    "a shape of another type": (
        "u = Constant <value = uint32[1] {200000000}> ()  s = Cast <to = 7> (u)  big = ConstantOfShape (s)",
        "200,000,000 values",
    ),
    "a product of integers": (
        _zeros("f", 5600, 5600) + "a = Cast <to = 7> (f)  p = MatMul (a, a)  big = Cast <to = 1> (p)",
        "operations",
    ),
    "a branch that expands": (
        f"""yes = Constant <value = bool {{1}}> ()
        big = If (yes) <then_branch = a () => (float[?] z) {{ {_zeros("z", 10**10)} }},
                        else_branch = b () => (float[?] w) {{ {_zeros("w", 1)} }}>""",
        "of ConstantOfShape",
    ),
}


def _model(nodes, more="", width=4):
    """It adds nothing to `x`, so that a policy which has it still acts as its reference says."""
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
    g (float[N, {width}] x) => (float[N, 4] y) {{ {nodes}  sum = ReduceSum <keepdims = 0> (big)  flag = IsNaN (sum)
    nought = Cast <to = 1> (flag)  y = Add (x, nought) }} {more}""")


def _within_policy(model, folder):
    def splice(graph):
        for node in graph.node:
            node.input[:] = ["y" if name == "obs__obs" else name for name in node.input]
        nodes = [onnx.helper.make_node("Identity", ["obs__obs"], ["x"]), *model.graph.node, *graph.node]
        del graph.node[:]
        graph.node.extend(nodes)
        graph.sparse_initializer.extend(model.graph.sparse_initializer)

    return edited(POLICY, folder / "policy.onnx", graph=splice)


def _adopt(source, folder):
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    rlserve.adopt(data, folder / "adopted.onnx", {"actions": [{"sizes": 4}]})


def _sparse():
    model = _model("big = Neg (holes)")
    parts = (onnx.numpy_helper.from_array(np.ones(1, kind), name) for kind, name in (("f4", "holes"), ("i8", "at")))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [10**10]))
    return model


def _calls():
    head = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    functions = [f"{head} f{i} (a) => (c) {{ b = own.f{i + 1} (a)  c = own.f{i + 1} (b) }}" for i in range(40)]
    return _model("big = own.f0 (x)", " ".join([*functions, f"{head} f40 (a) => (c) {{ c = Neg (a) }}"]))


def _shared_weights(folder):
    model = _model("big = Neg (x)")
    for i in range(1000):
        tensor = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[2**24], data_location=1)
        tensor.external_data.add(key="location", value=_holes(folder / "weights", 2**26).name)
    (folder / "theirs.onnx").write_bytes(model.SerializeToString())
    return folder / "theirs.onnx"


def _holes(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def _saved_model(folder):
    (folder / "assets.extra").mkdir()
    (folder / "assets.extra/rlserve.manifest.json").write_text("{}")
    return _holes(folder / "saved_model.pb", 2**32).parent


def _gzipped(start, filling):
    """10 GB once unpacked."""
    return gzip.compress(start) + gzip.compress(filling * (10**7 // len(filling))) * 1000


def _tar():
    member = tarfile.TarInfo("step_fn.onnx")
    member.size = 10**10
    return _gzipped(member.tobuf(), b"\0")


def _npz(folder, descr, shape, claimed=None):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(folder / "steps.npz", "w") as archive:
        archive.writestr("obs.npy", header.getvalue())
        archive.filelist[0].file_size = claimed or archive.filelist[0].file_size
    rlserve.check(POLICY, against=POLICY, drift={"observations": folder / "steps.npz"})


def _text(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name


def _manifest(folder, **keys):
    rlserve.load(edited(POLICY, folder / "policy.onnx", manifest=lambda document: document.update(keys)))


def _wide_state():
    return rlserve.load(ROOT / "tests/policies/48-256-LSTM128-12.onnx")


def _cycle():
    table = {}
    table.update(metadata=table, more=table)
    return table


def _huge_snapshot(folder):
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)  # For the map alone, which is never read.
    with _holes(folder / "snapshot", 2**35).open("rb") as file:
        rlserve.load(POLICY).restore(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


def _entry(name, **keys):
    return {"name": name, "tensor": name, "dtype": "float32", "shape": [4]} | keys


def _expect(source):
    rlserve.load(POLICY, expect=source)


_DEEP = functools.reduce(lambda inner, _: [inner], range(100), [])
CASES = {
    **{f"load: {k}": (lambda f, n=n: rlserve.load(_within_policy(_model(n), f)), w) for k, (n, w) in GRAPHS.items()},
    **{f"adopt: {k}": (lambda f, n=n: _adopt(_model(n), f), words) for k, (n, words) in GRAPHS.items()},
    "load: a sparse tensor": (lambda f: rlserve.load(_within_policy(_sparse(), f)), "made dense"),
    "adopt: a sparse tensor": (lambda f: _adopt(_sparse(), f), "made dense"),
    "adopt: nodes out of order": (lambda f: _adopt(_model(f"big = Tile (x, k)  k = {_ints(1, 10**11)}"), f), "of Tile"),
    "adopt: functions that double": (lambda f: _adopt(_calls(), f), "over 100,000 nodes"),
    "adopt: a huge input": (lambda f: _adopt(_model("big = Neg (x)", width=10**12), f), "its input 'x'"),
    "adopt: one file as 1,000 weights": (lambda f: _adopt(_shared_weights(f), f), "with its weights"),
    "adopt: an archive of 10 GB": (lambda f: _adopt(_tar(), f), "once unpacked"),
    "adopt: a 4 GiB file": (lambda f: _adopt(_holes(f / "p.onnx", 2**32), f), "4,294,967,296 bytes"),
    "load: a 4 GiB file": (lambda f: rlserve.load(_holes(f / "p.onnx", 2**32)), "4,294,967,296 bytes"),
    "load: a 4 GiB SavedModel": (lambda f: rlserve.load(_saved_model(f)), "4,294,967,298 bytes"),
    "manifest: a huge state": (lambda f: _manifest(f, state=[_entry("s", shape=[10**6] * 2)]), "state[0]: it has"),
    "manifest: 1,000 axes": (lambda f: _manifest(f, observations=[_entry("o", shape=[1] * 1000)]), "1,000 axes"),
    "manifest: huge noise": (lambda f: _manifest(f, noise=10**12), "all its inputs and outputs"),
    "manifest: 5,000 entries": (lambda f: _manifest(f, state=[_entry(f"s{i}") for i in range(5000)]), "5,000 entries"),
    "manifest: a long path": (lambda f: _manifest(f, observations=[_entry("o", path=[0] * 5000)]), "its path"),
    "manifest: nesting": (lambda f: _manifest(f, metadata={"deep": _DEEP}), "nesting"),
    "contract: 1 GiB": (lambda f: _expect(_holes(f / "c.json", 2**30)), "1,073,741,824 bytes"),
    "contract: an endless file": (lambda f: _expect("/dev/zero"), "over 67,108,864 bytes"),
    "contract: nested JSON": (lambda f: _expect(_text(f, "c.json", b"[" * 10**6)), "nesting"),
    "contract: a key of 100,000 parts": (lambda f: _expect(_text(f, "c.toml", b"a." * 10**5 + b"a=1")), "nesting"),
    "contract: a dict within itself": (lambda f: _expect(_cycle()), "nesting"),
    "spec: a long history": (lambda f: _expect({"observations": [{"shape": 4, "history": 10**9}]}), "its history"),
    "config: a billion environments": (lambda f: build_config(PPOConfig, {"envs": 10**9}), "at most 65536"),
    "recording: 10 GB unpacked": (lambda f: _npz(f, "<f4", (10**9, 4), 10**10), "once unpacked"),
    "recording: a billion empty steps": (lambda f: _npz(f, "<f4", (10**9, 0)), "1,000,000,000 steps"),
    "log: a line of 10 GB": (lambda f: list(read_log([_text(f, "l.gz", _gzipped(b"{", b" "))], Tally())), "A line"),
    "rewards: a line of 10 GB": (
        lambda f: list(read_rewards(Rewards(paths=(_text(f, "r.gz", _gzipped(b"id,reward\n", b"1")),)))),
        "A line",
    ),
    "rewards: a row of 10 GB": (
        lambda f: list(read_rewards(Rewards(paths=(_text(f, "r.gz", _gzipped(b"id,reward\n", b'"\n",')),)))),
        "A row",
    ),
    "group: a trillion agents": (lambda f: rlserve.load(POLICY).group(10**12), "1,000,000,000,000 agents"),
    "group: ids without end": (lambda f: rlserve.load(POLICY).group(itertools.repeat(0)), "agents"),
    "group: 9 GB of state": (lambda f: _wide_state().group(9 * 10**6), "values of state"),
    "snapshot: 32 GiB": (_huge_snapshot, "34,359,738,368 bytes"),
}


def main():
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    for name, (attempt, _) in CASES.items():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, resource.RLIM_INFINITY))
        start, message = time.process_time(), "It was accepted."
        with tempfile.TemporaryDirectory() as folder:
            try:
                attempt(Path(folder))
            except rlserve.Error as error:
                message = str(error)
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(json.dumps({"case": name, "seconds": round(seconds, 2), "peak_mb": peak, "message": message}), flush=True)


if __name__ == "__main__":
    main()
