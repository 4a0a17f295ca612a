"""Plays CartPole through a server with Triton's own client, and prints each episode's actions."""

import json
import sys

import gymnasium as gym
import numpy as np
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

address, model = sys.argv[1:]
client = triton.InferenceServerClient(address)
assert client.is_server_live()
assert client.is_server_ready()
assert client.is_model_ready(model)
assert client.get_server_metadata()["name"] == "rlserve"
assert client.get_model_metadata(model)["inputs"][0] == {"name": "obs__obs", "datatype": "FP32", "shape": [-1, 4]}


def infer(binary, compression=None, **arrays):
    inputs = [triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
    for each, array in zip(inputs, arrays.values(), strict=True):
        each.set_data_from_numpy(array, binary)
    outputs = None if binary else [triton.InferRequestedOutput(name, False) for name in ("action__action", "snapshot")]
    return client.infer(model, inputs, outputs=outputs, request_compression_algorithm=compression)


env, carried, episodes = gym.make("CartPole-v1"), {"id": np.array(["player"], object)}, []
for episode, (binary, compression) in enumerate([(True, None), (False, None), (True, "gzip")]):
    obs, actions, done = env.reset(seed=episode)[0], [], False
    while not done:
        reply = infer(binary, compression, obs__obs=obs[None], reset=np.array([not actions]), **carried)
        carried = {"snapshot": reply.as_numpy("snapshot")}
        actions.append(int(reply.as_numpy("action__action")[0]))
        obs, _, terminated, truncated, _ = env.step(actions[-1])
        done = terminated or truncated
    episodes.append(actions)
try:
    refusal = infer(True, obs__obs=np.full((1, 4), np.nan, np.float32))
except InferenceServerException as error:
    refusal = [error.status(), error.message()]
print(json.dumps({"episodes": episodes, "refusal": refusal}))
