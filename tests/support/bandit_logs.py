"""Logs of the built-in linear bandit, and of a simpler one, whose true values are known in closed form."""

import numpy as np

import rlserve
from tests.support.editing import edited
from tests.support.policies import POLICIES

ARMS = np.arange(5)[:, None] + np.arange(15.0)


def contexts(rng, count):
    return rng.integers(-10, 10, (count, 15)).astype(np.float32)


def write_log(policy, folder, seed, count, **sampling):
    """Returns the flags that read it."""
    rng, log, rewards = np.random.default_rng(seed), folder / f"{seed}.jsonl", folder / f"{seed}.csv"
    size = min(count, 10_000)
    group = policy.group(size, seed, log=log, **sampling)
    with rewards.open("w") as file:
        file.write("decision_id,reward\n")
        for _ in range(count // size):
            obs = contexts(rng, size)
            decision = group.act(obs)
            paid = (obs * ARMS[decision.action]).sum(axis=1) + rng.normal(0, 0.01, size)
            file.writelines(f"{id},{reward}\n" for id, reward in zip(decision.decision_id, paid, strict=True))
    return ["--logs", log, "--rewards", rewards]


def value_and_regret(policy, count=200_000, **sampling):
    """From each arm's true mean and the policy's own chances, over fresh contexts."""
    rng, size = np.random.default_rng(2**40), min(count, 50_000)
    group, totals = policy.group(size, 0, extras=["probs__action"], **sampling), np.zeros(2)
    for _ in range(count // size):
        obs = contexts(rng, size)
        means = obs @ ARMS.T
        value = (group.act(obs).extras["probs__action"] * means).sum(axis=1)
        totals += value.sum(), (means.max(axis=1) - value).sum()
    return totals / count


def with_defaults(path, **defaults):
    """Writes a policy of ten actions whose logits are its observation."""

    def change(manifest):
        manifest["defaults"] |= defaults
        manifest["id"] = repr(defaults)

    return edited(POLICIES / "others/ten_classes.onnx", path, manifest=change)


def write_picks(path, folder, count, seed=0, pay=lambda rng, picked: rng.normal(picked), **sampling):
    """Logs such a policy. `pay` turns the logit that it picked into a reward. Returns `check`'s arguments."""
    rng, logs, rewards = np.random.default_rng(seed), folder / f"{seed}.jsonl", folder / f"{seed}.csv"
    obs = rng.normal(size=(count, 10))
    decision = rlserve.load(path).group(count, seed, log=logs, **sampling).act(obs)
    paid = pay(rng, obs[np.arange(count), decision.action])
    rewards.write_text("id,reward\n" + "".join(map("{},{}\n".format, decision.decision_id, paid)))
    return {"logs": logs, "rewards": rewards}
