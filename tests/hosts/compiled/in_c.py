"""A compiled policy, called through ctypes. Its structs are laid out from the manifest, as the manual describes."""

import ctypes
import math

import numpy as np

import rlserve
from rlserve_runtime.format.policy_file import read_policy_file
from tests.hosts.build import run


class InC:
    """Has each function of the header as a method, without the prefix. Arrays are passed as pointers."""

    def __init__(self, policy, folder, compiler=("gcc", "-O1"), extras=None, **options):
        """`extras` has the size of each."""
        rlserve.compile(policy, folder, name="policy", extras=extras or (), **options)
        run(*compiler, "-fPIC", "-c", "policy.c", cwd=folder)
        run("gcc", "-shared", "-nostdlib", "-Wl,--no-undefined", "policy.o", "-o", "policy.so", cwd=folder)
        self._library, self.manifest = ctypes.CDLL(folder / "policy.so"), read_policy_file(policy).manifest
        self._library.policy_error.restype = ctypes.c_char_p

        def arrays(entries):
            return [(each.name, each.tensor_type.dtype, (each.size,)) for each in entries]

        state = sum(math.prod(each.shape) for each in self.manifest.state)
        agent = [("seed", "u8"), ("id", "u8"), ("t", "u8"), ("temperature", "f4"), ("epsilon", "f4"), ("name", "S64")]
        more = [(name, "f4", (size,)) for name, size in (extras or {}).items()]
        self.Obs = np.dtype(arrays(self.manifest.observations), align=True)
        self.Decision = np.dtype([*arrays(self.manifest.actions), *more, ("log_prob", "f4")], align=True)
        self.Agent = np.dtype([*agent, ("state", "f4", (state,))], align=True)

    def __getattr__(self, name):
        def passed(x):
            return x.ctypes if isinstance(x, np.ndarray) else ctypes.c_uint64(x) if isinstance(x, int) else x

        return lambda *arguments: getattr(self._library, f"policy_{name}")(*map(passed, arguments))

    def agents(self, seed, ids, **fields):
        agents = np.zeros(len(ids), self.Agent)
        for row, id in enumerate(ids):
            init, id = (self.init_named, id.encode()) if isinstance(id, str) else (self.init, id)
            assert init(agents[row:], seed, id) == 0
        for key, value in fields.items():
            agents[key] = value
        return agents

    def agents_for(self, vectors):
        fields = {key: vectors[key] for key in ("t", "temperature", "epsilon") if key in vectors}
        return self.agents(vectors["seed"], vectors["ids"], **fields)

    def saved(self, agent):
        buffer = np.zeros(4096 + self.Agent.itemsize, np.uint8)
        return buffer[: self.snapshot(agent, buffer)].tobytes()

    def restored(self, snapshot):
        agent = np.zeros(1, self.Agent)
        if status := self.restore(agent, snapshot, len(snapshot)):
            raise ValueError(self.error(status).decode())
        return agent

    def inputs(self, step, count):
        obs, masks = np.zeros(count, self.Obs), []
        for name, rows in step["obs"].items():
            obs[name] = rows[:count]
        for action in self.manifest.discrete_actions if step["mask"] else ():
            masks.append(np.uint8(step["mask"].get(action.name, np.ones((count, action.choices))))[:count])
        return obs, np.hstack(masks) if masks else None

    def play(self, agents, steps):
        """In the layout of the vectors."""
        results = []
        for step in steps:
            for row in np.flatnonzero(step["reset"][: len(agents)]):
                self.reset(agents[row:])
            decisions = np.zeros(len(agents), self.Decision)
            assert self.act_many(agents, *self.inputs(step, len(agents)), decisions, len(agents), None) == 0
            actions = {action.name: decisions[action.name] for action in self.manifest.actions}
            results.append({"action": actions, "log_prob": decisions["log_prob"], "all": decisions})
        return results
