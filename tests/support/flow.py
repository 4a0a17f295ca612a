"""A small flow policy: ten Euler steps from normal noise to a chunk of four actions of two elements."""

import numpy as np

from tests.support.originals import graph, weight

STEPS, CHUNK, SIZE = 10, 4, 2
SPEC = {"noise": "x0", "actions": [{"distribution": "implicit", "chunk": CHUNK}]}


def flow(draws_inside=False):
    nodes = "seen = MatMul(obs, w) like = MatMul(seen, v) x0 = RandomNormalLike(like) " * draws_inside
    nodes = nodes or "seen = MatMul(obs, w) "
    for i in range(STEPS):
        nodes += f"a{i} = MatMul(x{i}, u) b{i} = Sum(a{i}, seen, t{i}) c{i} = Tanh(b{i}) d{i} = MatMul(c{i}, v) "
        nodes += f"e{i} = Mul(d{i}, dt) x{i + 1} = Add(x{i}, e{i}) "
    inputs = "float[N,3] obs" + ", float[N,8] x0" * (not draws_inside)
    text = f"g ({inputs}) => (float[N,4,2] actions) {{ {nodes} actions = Reshape(x{STEPS}, shape) }}"
    times = {f"t{i}": (16,) for i in range(STEPS)}
    return graph(text, w=(3, 16), u=(8, 16), v=(16, 8), dt=np.float32(1 / STEPS), shape=np.array([-1, 4, 2]), **times)


def chunk_for(obs, x):
    """The same flow in numpy."""
    model = flow()
    w, u, v = (weight(model, name).astype(float) for name in "wuv")
    for i in range(STEPS):
        x = x + np.tanh(x @ u + obs @ w + weight(model, f"t{i}")) @ v / STEPS
    return x.reshape(CHUNK, SIZE)


def normals(seed, id, t, count):
    """The network's draws, by the formulas of docs/format.md."""

    def draw(key, i):
        z = (key + 0x9E3779B97F4A7C15 * (i + 1)) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    uniform = np.array([((draw(draw(draw(seed, id), t), j) >> 41) + 0.5) / 2**23 for j in range(2 * count)])
    return np.sqrt(-2 * np.log(uniform[:count])) * np.cos(2 * np.pi * uniform[count:])
