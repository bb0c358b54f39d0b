"""Saves small actors with the libraries themselves, each with the library's own actions.

`python library_checkpoints.py FOLDER` runs in an environment of its own, since these libraries
conflict with td3's dependencies. Each case is a folder with `checkpoint` and `actions.npz`.
"""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

LOW, HIGH = np.float32([-2, 0]), np.float32([2, 10])
ACTIONS = gymnasium.spaces.Box(LOW, HIGH)
OBSERVATIONS = gymnasium.spaces.Box(-np.inf, np.inf, (5,), np.float32)
CENTRE, SPREAD = np.float32([0, 1, -30, 0.2, 4]), np.float32([1, 0.01, 5, 2, 1])
RANDOM = np.random.default_rng(0)
SEEN = np.float32(CENTRE + SPREAD * RANDOM.normal(size=(64, 5)))
# Some lie far enough out for a normaliser to clip them.
EPISODE = np.float32(CENTRE + SPREAD * RANDOM.normal(size=(20, 5)) * RANDOM.choice([1, 8], (20, 1)))


def case(name):
    (folder := Path(sys.argv[1]) / name).mkdir(parents=True)
    return folder / "checkpoint"


def record(file, act):
    with torch.no_grad():
        actions = np.array([np.ravel(act(torch.tensor(row[None]))) for row in EPISODE])
    np.savez(file.with_name("actions.npz"), observations=EPISODE, actions=actions)


def shaken(module, spread=0.2):
    """Fresh gains are 1 and fresh biases 0, which would hide one that is not read."""
    with torch.no_grad():
        for name, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, nn.Parameter) or name.endswith("norm1.running_mean"):
                tensor += spread * torch.randn_like(tensor)
    return module


def rl_games():
    from rl_games.algos_torch.players import PpoPlayerContinuous, SACPlayer

    def player(kind, name, model, clip_actions=True, mu_activation="None", mlp=None, **network):
        space = {"mu_activation": mu_activation, "sigma_activation": "None", "fixed_sigma": True}
        space |= {"mu_init": {"name": "default"}, "sigma_init": {"name": "default"}}
        layers = {"units": [12, 8], "activation": "elu", "initializer": {"name": "default"}}
        network |= {"name": name, "space": {"continuous": space}, "mlp": layers | (mlp or {})}
        config = {"normalize_input": True, "normalize_value": True, "clip_actions": clip_actions}
        config |= {"env_name": "", "device_name": "cpu", "player": {}}
        config["env_info"] = {"action_space": ACTIONS, "observation_space": OBSERVATIONS}
        made = kind({"model": {"name": model}, "network": network, "config": config})
        shaken(made.model).running_mean_std.train()(torch.tensor(SEEN))
        made.model.eval()
        made.has_batch_dimension, made.batch_size = True, 1
        made.reset()
        return made

    def rnn(name="lstm", **settings):
        return {"rnn": {"name": name, "units": 6, "layers": 1} | settings}

    for name, network in {
        "mlp": {},
        "unclipped": {"clip_actions": False},
        "tanh": {"mu_activation": "tanh"},
        "d2rl": {"mlp": {"d2rl": True}, "normalization": "layer_norm"},
        "lstm": rnn(layer_norm=True, layers=2),
        "lstm-first": rnn(before_mlp=True) | {"separate": True},
        "gru-first-concat": rnn("gru", before_mlp=True, concat_output=True, layer_norm=True),
        "gru-concat": rnn("gru", concat_input=True, concat_output=True),
        "lstm-same-sizes": rnn(before_mlp=True, units=5) | {"mlp": {"units": [5]}},
    }.items():
        ppo = player(PpoPlayerContinuous, "actor_critic", "continuous_a2c_logstd", **network)
        saved = {"model": ppo.model.state_dict(), "epoch": 3, "last_mean_rewards": np.float32(1)}
        torch.save(saved, file := case(f"rl_games-{name}"))
        ppo.restore(str(file))
        record(file, lambda obs, ppo=ppo: ppo.get_action(obs, is_deterministic=True))

    # Its player forgets to rescale, so this is the action that its agent gives the env.
    from rl_games.algos_torch.sac_agent import SACAgent

    sac = player(SACPlayer, "soft_actor_critic", "soft_actor_critic", log_std_bounds=[-5, 2])
    agent = object.__new__(SACAgent)
    agent.model, agent.normalize_input = sac.model, True
    agent.action_low, agent.action_high = torch.tensor(LOW), torch.tensor(HIGH)
    agent.action_scale, agent.action_bias = torch.tensor([HIGH - LOW, HIGH + LOW]) / 2
    torch.save(agent.get_weights(), file := case("rl_games-sac"))
    record(file, lambda obs: agent.act(obs, 2))


def skrl():
    from skrl.agents.torch.ppo import PPO
    from skrl.agents.torch.td3 import TD3
    from skrl.resources.preprocessors.torch import RunningStandardScaler
    from skrl.utils.model_instantiators.torch import deterministic_model, shared_model

    spaces = {"observation_space": OBSERVATIONS, "action_space": ACTIONS, "device": "cpu"}
    network = [{"name": "net", "input": "OBSERVATIONS", "layers": [12, 8], "activations": "elu"}]

    def save(name, kind, models, apart=False):
        file = case(f"skrl-{name}")
        for role, model in models.items():
            model.init_state_dict(role=role)
        config = {"observation_preprocessor": RunningStandardScaler}
        config["observation_preprocessor_kwargs"] = {"size": 5, "device": "cpu"}
        config["experiment"] = {"store_separately": apart}
        agent = kind(models=models, cfg=config, **spaces)
        shaken(agent.policy)
        agent.checkpoint_modules["observation_preprocessor"](torch.tensor(SEEN), train=True)
        if apart:
            agent.experiment_dir = file.parent
            (file.parent / "checkpoints").mkdir()
            agent.write_checkpoint(timestep=100, timesteps=100)
        else:
            agent.save(file)

        def act(obs):
            actions, outputs = agent.act(obs, None, timestep=100, timesteps=100)
            return outputs.get("mean_actions", actions)

        record(file, act)

    for name in ("ppo", "apart"):
        parameters = [{"network": network, "output": output} for output in ("ACTIONS", "ONE")]
        both = shared_model(roles=["policy", "value"], parameters=parameters, **spaces)
        save(name, PPO, {"policy": both, "value": both}, apart=name == "apart")
    critics = ("critic_1", "critic_2", "target_critic_1", "target_critic_2")
    outputs = dict.fromkeys(["policy", "target_policy"], "tanh(ACTIONS)")
    outputs |= dict.fromkeys(critics, "ONE")
    models = {
        k: deterministic_model(network=network, output=v, **spaces) for k, v in outputs.items()
    }
    save("td3", TD3, models)


def rsl_rl():
    from rsl_rl.algorithms import SAC
    from rsl_rl.models import MLPModel, RNNModel
    from tensordict import TensorDict

    def observing(rows):
        return TensorDict({"policy": torch.as_tensor(rows)}, [len(rows)])

    def model(kind=MLPModel, distribution=None, network=None, **settings):
        squashed = {"action_range": (LOW, HIGH)} if distribution == "SquashedGaussian" else {}
        if distribution:
            settings["distribution_cfg"] = {"class_name": f"{distribution}Distribution"} | squashed
        if network:
            settings["network_cfg"] = {"class_name": "ResidualMLP", "hidden_dim": 8}
        groups = {"actor": ["policy"]}
        made = kind(
            observing(SEEN), groups, "actor", 2, (12, 8), obs_normalization=True, **settings
        )
        made.update_normalization(observing(SEEN))
        shaken(made)(observing(SEEN))
        made.reset()
        return made.eval()

    for name, actor in {
        "sac": model(distribution="SquashedGaussian"),
        "sac-residual": model(distribution="SquashedGaussian", network="residual"),
        "ppo": model(distribution="Gaussian"),
        "gru": model(RNNModel, "Gaussian", rnn_type="gru", rnn_hidden_dim=6),
        "heteroscedastic": model(distribution="HeteroscedasticGaussian"),
        "beta": model(distribution="Beta"),
        "deterministic": model(),
    }.items():
        saved = {"actor_state_dict": actor.state_dict(), "critic_state_dict": model().state_dict()}
        if name.startswith("sac"):
            algorithm, critics = object.__new__(SAC), nn.ModuleList([model(), model()])
            optimizer = torch.optim.Adam(actor.parameters())
            vars(algorithm).update(
                dict.fromkeys(
                    ["actor_optimizer", "critic_optimizer", "alpha_optimizer"], optimizer
                ),
                **dict.fromkeys(["log_alpha", "_max_abs_return"], torch.zeros(())),
                **dict.fromkeys(["num_env_steps", "num_critic_updates", "reward_normalization"], 1),
                _raw_actor=actor,
                _raw_critics=critics,
                target_critics=critics,
                _return_normalizer=model().obs_normalizer,
            )
            saved = algorithm.save()
        torch.save(saved | {"iter": 3, "infos": None}, file := case(f"rsl_rl-{name}"))
        record(file, lambda obs, actor=actor: actor(observing(obs)))


def tianshou():
    from tianshou.algorithm import PPO, SAC, TD3
    from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
    from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
    from tianshou.algorithm.modelfree.sac import SACPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils import RunningMeanStd
    from tianshou.utils.net import continuous
    from tianshou.utils.net.common import Net

    def actor(
        kind=continuous.ContinuousActorProbabilistic, norm=None, activation=nn.ReLU, **settings
    ):
        body = Net(state_shape=5, hidden_sizes=[12, 8], norm_layer=norm, activation=activation)
        made = kind(preprocess_net=body, action_shape=2, **settings)
        body.model.model[0].weight.data *= 0.1
        return shaken(made, 0.05)

    def critic(concat=True):
        body = Net(state_shape=5, action_shape=2 * concat, hidden_sizes=[4], concat=concat)
        return continuous.ContinuousCritic(preprocess_net=body)

    def off_policy(kind, policy):
        optimizers = dict.fromkeys(["policy_optim", "critic_optim"], AdamOptimizerFactory())
        return kind(policy=policy, critic=critic(), **optimizers)

    def deterministic(**settings):
        made = actor(continuous.ContinuousActorDeterministic, **settings)
        return off_policy(TD3, ContinuousDeterministicPolicy(actor=made, action_space=ACTIONS))

    def ppo(**settings):
        policy = ProbabilisticActorPolicy(
            actor=actor(**settings),
            dist_fn=lambda pair: torch.distributions.Normal(*pair),
            deterministic_eval=True,
            action_space=ACTIONS,
        )
        return PPO(policy=policy, critic=critic(False), optim=AdamOptimizerFactory())

    gaussian = actor(unbounded=True, conditioned_sigma=True)
    for name, algorithm in {
        "td3": deterministic(norm=nn.LayerNorm),
        "td3-max-action": deterministic(max_action=3.0),
        "td3-head": deterministic(activation=nn.Tanh, hidden_sizes=[6]),
        "sac": off_policy(SAC, SACPolicy(actor=gaussian, action_space=ACTIONS)),
        "ppo": ppo(unbounded=True),
        "ppo-bounded": ppo(),
    }.items():
        saved, statistics = algorithm.state_dict(), RunningMeanStd(clip_max=None, epsilon=0)
        if name == "ppo":
            (statistics := RunningMeanStd()).update(SEEN)
            saved = {"model": saved, "obs_rms": statistics}
        torch.save(saved, file := case(f"tianshou-{name}"))
        act, normalized = algorithm.policy.compute_action, statistics.norm
        record(file, lambda obs, a=act, n=normalized: a(n(obs[0].numpy()), info={}))


def d3rlpy():
    import d3rlpy
    from d3rlpy import algos, preprocessing
    from d3rlpy.models import VectorEncoderFactory

    standard = preprocessing.StandardObservationScaler(mean=CENTRE, std=SPREAD)
    between = preprocessing.MinMaxObservationScaler(minimum=SEEN.min(0), maximum=SEEN.max(0))
    scaled = {"action_scaler": preprocessing.MinMaxActionScaler(minimum=LOW, maximum=HIGH)}
    small = VectorEncoderFactory([12, 8])
    busy = VectorEncoderFactory([12, 8], "swish", use_layer_norm=True, dropout_rate=0.5)
    last = VectorEncoderFactory([12, 8], use_batch_norm=True, last_activation="tanh")
    for name, config in {
        "td3bc": algos.TD3PlusBCConfig(
            actor_encoder_factory=busy, observation_scaler=standard, **scaled
        ),
        "sac": algos.SACConfig(actor_encoder_factory=last, observation_scaler=between),
        "iql": algos.IQLConfig(actor_encoder_factory=small, observation_scaler=standard, **scaled),
        "bc": algos.BCConfig(encoder_factory=small),
        "bcq": algos.BCQConfig(actor_encoder_factory=small),
    }.items():
        algorithm, file = config.create(), case(f"d3rlpy-{name}")
        algorithm.create_impl((5,), 2)
        for module in algorithm.impl.modules.get_torch_modules().values():
            shaken(module, 0.05)
        algorithm.save(str(file))
        algorithm.save_model(str(file.with_name("model.pt")))
        described = d3rlpy.base.LearnableConfigWithShape((5,), 2, config)
        file.with_name("params.json").write_text(described.serialize())
        d3rlpy.load_learnable(str(file)).save_policy(str(file.with_name("policy.pt")))
        record(file, lambda obs, algorithm=algorithm: algorithm.predict(obs.numpy()))


if __name__ == "__main__":
    for library in (rl_games, skrl, rsl_rl, tianshou, d3rlpy):
        torch.manual_seed(0)
        library()
