"""A host written from docs/format.md alone. It uses nothing of rlserve's."""

import hashlib
import json

import numpy as np
import onnxruntime


def draw(key, i):
    z = (key + 0x9E3779B97F4A7C15 * (i + 1)) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def uniform(seed, id, t, j):
    if isinstance(id, str):
        id = int.from_bytes(hashlib.sha256(id.encode()).digest()[:8], "little")
    return ((draw(draw(draw(seed, id), t), j) >> 41) + 0.5) / 2**23


class PlainHost:
    def __init__(self, path, seed, id):
        self.session = onnxruntime.InferenceSession(str(path))
        self.manifest = json.loads(self.session.get_modelmeta().custom_metadata_map["rlserve.manifest"])
        self.seed, self.id, self.t = seed, id, 0
        self.reset()

    def reset(self):
        self.state = {entry["tensor"]: np.zeros([1, *entry["shape"]], "f") for entry in self.manifest["state"]}

    def feed(self, obs, masks, **sampling):
        feed = {f"state__{key}": value for key, value in self.state.items()}
        for entry in self.manifest["observations"]:
            value = obs
            for key in entry["path"]:
                value = value[key]
            dtype = np.int32 if "sizes" in entry else np.uint8 if entry["dtype"] == "uint8" else np.float32
            feed[f"obs__{entry['tensor']}"] = np.array([value], dtype)
        for entry in self.manifest["actions"]:
            if entry["kind"] == "discrete":
                feed[f"mask__{entry['tensor']}"] = np.array([masks.get(entry["name"], [1] * sum(entry["sizes"]))], "f")
        if self.manifest["noise"]:
            columns = range(self.manifest["noise"])
            feed["noise"] = np.array([[uniform(self.seed, self.id, self.t, j) for j in columns]], "f")
        return feed | {name: np.array([value], "f") for name, value in (self.manifest["defaults"] | sampling).items()}

    def run(self, feed):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, feed), strict=True))

    def act(self, obs, masks, **sampling):
        outputs = self.run(self.feed(obs, masks, **sampling))
        self.state = {key: outputs[f"next_state__{key}"] for key in self.state}
        self.t += 1
        return outputs
