"""Writes the stored checkpoints, each with its own trainer's classes, and what that trainer computes from them.

    pip install rsl-rl-lib==6.1.0 rl-games==1.6.5 skrl==2.1.1 godot-rl==0.8.2 safetensors
    python make.py rsl_rl rl_games skrl godot safetensors

`old_rsl_rl` needs rsl-rl-lib 2.3.3 instead, and `old_stable_baselines` needs stable-baselines3 1.3.0 with gym 0.23.1.
Rows of the observations are successive steps of one agent.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

HERE = Path(__file__).parent
torch.manual_seed(0)
OBS = 3 + 2 * torch.randn(12, 5)


def shaken(module):
    """Fresh weights are too tidy to catch a slip: biases are 0, and stddevs are 1."""
    for each in module.parameters():
        each.data += 0.2 * torch.randn_like(each)
    return module


def record(name, actions, stddev=None):
    results = {"obs": OBS, "actions": actions} | ({} if stddev is None else {"stddev": stddev})
    (HERE / f"{name}.json").write_text(json.dumps({key: each.tolist() for key, each in results.items()}) + "\n")


def rsl_rl():
    from rsl_rl.models import MLPModel, RNNModel
    from tensordict import TensorDict

    obs = TensorDict({"policy": OBS}, [len(OBS)])
    gaussian = {"class_name": "GaussianDistribution"}
    cases = {
        "mlp": (MLPModel, gaussian, {}),
        "lstm": (RNNModel, gaussian | {"std_type": "log"}, {"rnn_hidden_dim": 6, "rnn_num_layers": 2}),
        "gru": (RNNModel, gaussian, {"rnn_hidden_dim": 6, "rnn_type": "gru"}),
        "squashed": (MLPModel, {"class_name": "SquashedGaussianDistribution", "action_range": (-1, 3)}, {}),
        "state_dependent": (MLPModel, {"class_name": "HeteroscedasticGaussianDistribution", "std_type": "log"}, {}),
    }
    for name, (kind, distribution, more) in cases.items():
        settings = {"hidden_dims": [8, 8], "obs_normalization": True, "distribution_cfg": dict(distribution), **more}
        actor = shaken(kind(obs, {"actor": ["policy"]}, "actor", 3, **settings))
        actor.update_normalization(obs)
        torch.save(
            {"actor_state_dict": actor.eval().state_dict(), "iter": 7, "infos": None}, HERE / f"rsl_rl_{name}.pt"
        )
        actions = torch.cat([actor(obs[i : i + 1]) for i in range(len(OBS))])
        actor(obs[-1:], stochastic_output=True)
        record(f"rsl_rl_{name}", actions, None if name == "squashed" else actor.output_std[0])
        if name == "state_dependent":
            export = actor.as_onnx()
            names = {"input_names": ["obs"], "output_names": ["actions"]}
            torch.onnx.export(export, (OBS[:1],), HERE / f"rsl_rl_{name}.onnx", dynamo=False, **names)


def old_rsl_rl():
    from rsl_rl.modules import ActorCriticRecurrent, EmpiricalNormalization

    model = shaken(ActorCriticRecurrent(5, 7, 3, [8, 8], [4], rnn_hidden_dim=6))
    normaliser = EmpiricalNormalization([5])
    normaliser(OBS)
    saved = {"model_state_dict": model.state_dict(), "obs_norm_state_dict": normaliser.eval().state_dict(), "iter": 7}
    torch.save(saved, HERE / "rsl_rl_2.pt")
    record("rsl_rl_2", torch.cat([model.act_inference(normaliser(row[None])) for row in OBS]), model.std)


def rl_games():
    from rl_games.algos_torch.model_builder import ModelBuilder

    default = {"name": "default"}
    continuous = {"mu_activation": "None", "sigma_activation": "None", "mu_init": default, "fixed_sigma": True}
    continuous["sigma_init"] = {"name": "const_initializer", "val": 0}
    cases = {
        "continuous": ("continuous_a2c_logstd", {"continuous": continuous}, 3),
        "multi_discrete": ("multi_discrete_a2c", {"multi_discrete": None}, [3, 2]),
    }
    for name, (kind, space, count) in cases.items():
        mlp = {"units": [8, 8], "activation": "elu", "initializer": default}
        network = {"name": "actor_critic", "separate": name != "continuous", "space": space, "mlp": mlp}
        sizes = {"actions_num": count, "input_shape": (5,), "normalize_input": True, "normalize_value": True}
        model = shaken(ModelBuilder().load({"model": {"name": kind}, "network": network}).build(sizes))
        model.running_mean_std(OBS)
        saved = {"model": model.eval().state_dict(), "epoch": 7, "last_mean_rewards": np.float32(1.5)}
        torch.save(saved, HERE / f"rl_games_{name}.pt", _use_new_zipfile_serialization=name != "continuous")
        result = model({"is_train": False, "prev_actions": None, "obs": OBS.clone()})
        if name == "continuous":
            record("rl_games_continuous", result["mus"], result["sigmas"][-1])
        else:
            record(f"rl_games_{name}", torch.stack([each.argmax(1) for each in result["logits"]], 1))


def skrl():
    from gymnasium.spaces import Box
    from skrl.agents.torch.ppo import PPO
    from skrl.resources.preprocessors.torch import RunningStandardScaler
    from skrl.utils.model_instantiators.torch import shared_model

    spaces = {"observation_space": Box(-99, 99, (5,)), "action_space": Box(-1, 1, (3,)), "device": "cpu"}
    network = [{"name": "net", "input": "OBSERVATIONS", "layers": [8, 8], "activations": "elu"}]
    heads = [{"network": network, "output": output} for output in ("ACTIONS", "ONE")]
    model = shared_model(**spaces, roles=["policy", "value"], parameters=heads)
    scaler = {"observation_preprocessor": RunningStandardScaler}
    scaler["observation_preprocessor_kwargs"] = {"size": 5, "device": "cpu"}
    for role in ("policy", "value"):
        model.init_state_dict(role=role)
    agent = PPO(models={"policy": shaken(model), "value": model}, cfg=scaler, **spaces)
    agent._observation_preprocessor(OBS, train=True)
    agent.save(str(HERE / "skrl.pt"))
    _, outputs = agent.policy.act({"observations": agent._observation_preprocessor(OBS)}, role="policy")
    record("skrl", outputs["mean_actions"], outputs["log_std"].exp())


def godot():
    """Godot RL Agents' own exporter, and its own reading of the output, for a move and a jump."""
    import onnx
    from godot_rl.core.utils import ActionSpaceProcessor
    from godot_rl.wrappers.onnx.stable_baselines_export import export_model_as_onnx
    from gymnasium import Env, spaces
    from stable_baselines3 import PPO

    env, reader = Env(), ActionSpaceProcessor(spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(2)]), convert=True)
    env.observation_space, env.action_space = spaces.Dict(obs=spaces.Box(-99, 99, (5,))), reader.action_space
    model = PPO("MultiInputPolicy", env, policy_kwargs={"net_arch": [8]})
    shaken(model.policy)
    means = model.policy.get_distribution({"obs": OBS}).mode()
    model.policy.action_net.bias -= means.mean(0)  # So that it sometimes jumps, and sometimes does not.
    export_model_as_onnx(model, str(HERE / "godot.onnx"))
    exported = onnx.load(HERE / "godot.onnx")
    for node in exported.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    onnx.save(exported, HERE / "godot.onnx")
    (HERE / "godot.onnx.data").unlink()
    record(
        "godot", np.column_stack(reader.to_original_dist(model.predict({"obs": OBS.numpy()}, deterministic=True)[0]))
    )


def safetensors():
    from safetensors.torch import save_file

    trunk = torch.nn.Sequential(
        *(x for size in (5, 8, 8, 8, 8, 8) for x in (torch.nn.Linear(size, 8), torch.nn.SiLU()))
    )
    model = shaken(torch.nn.ModuleDict({"trunk": trunk, "head": torch.nn.Linear(8, 3)})).bfloat16()
    save_file(model.state_dict(), HERE / "mlp.safetensors")
    record("mlp", model.float()["head"](trunk(OBS)).tanh())


def old_stable_baselines():
    import gym
    from stable_baselines3 import DQN, PPO, SAC
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    class Env(gym.Env):
        observation_space = gym.spaces.Box(-99, 99, (5,))

        def __init__(self, action_space):
            self.action_space = action_space

        def reset(self):
            return 3 + 2 * torch.randn(5).numpy()

    box = gym.spaces.Box(-1, 3, (3,))
    cases = [(PPO, box, [8, {"pi": [6], "vf": [4]}]), (SAC, box, [8]), (DQN, gym.spaces.Discrete(3), [8])]
    for kind, space, layers in cases:
        env, name = VecNormalize(DummyVecEnv([lambda space=space: Env(space)])), f"sb3_1_{kind.__name__.lower()}"
        env.obs_rms.update(OBS.numpy())
        model = kind("MlpPolicy", env, policy_kwargs={"net_arch": layers})
        shaken(model.policy)
        model.save(HERE / name, exclude=["lr_schedule", "clip_range", "exploration_schedule"])  # These are code.
        (HERE / name).mkdir(exist_ok=True)
        env.save(HERE / name / "vecnormalize.pkl")
        record(name, model.predict(env.normalize_obs(OBS.numpy()), deterministic=True)[0])


if __name__ == "__main__":
    with torch.no_grad():
        for trainer in sys.argv[1:]:
            globals()[trainer]()
