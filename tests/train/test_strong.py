"""The `strong` recipe, against a plain reference made of torch's own layers and distributions."""

import copy
import math
import tomllib
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
import tomli_w
import torch
from agents import small_agent
from gymnasium.spaces import Box
from plants import QUICK, Regulator
from torch import nn
from torch.distributions import Normal, TanhTransform

from td3_serve import Policy
from td3_train import Agent, evaluate, export, train
from td3_train._agent.agent import state_of

ATOMS = torch.linspace(-5, 5, 101, dtype=torch.float64)
SPACES = Box(-9, 9, (3,)), Box(-1, 1, (2,))


class BatchNorm(nn.BatchNorm1d):
    """As in XQC, it remembers the batch's own variance, where torch takes the unbiased one."""

    def forward(self, x):
        if self.training:
            self.running_var -= self.momentum / (1 - self.momentum) * x.detach().var(0) / len(x)
        return super().forward(x)


def network(tensors, name, member=None):
    def get(part):
        tensor = tensors[f"{name}.{part}"].double()
        return tensor if member is None else tensor[member].T.squeeze(-1)

    count, layers = sum(key.startswith(f"{name}.weight") for key in tensors), []
    for i in range(count):
        is_last, weight = i + 1 == count, get(f"weight{i}")
        layers.append(linear := nn.Linear(*weight.shape[::-1], bias=is_last).double())
        linear.weight.data = weight.clone()
        if is_last:
            linear.bias.data = get(f"bias{i}").clone()
        else:
            layers += [BatchNorm(len(weight), momentum=0.01).double(), nn.SiLU()]
    return nn.Sequential(*layers)


def projected(shares, reward, discount):
    """C51's algorithm 1."""
    target = torch.zeros(101, dtype=torch.float64)
    for atom, share in zip(ATOMS.tolist(), shares.tolist(), strict=True):
        place = (min(max(reward + discount * atom, -5), 5) + 5) / 0.1
        lower, upper = math.floor(place), min(math.ceil(place), 100)
        target[lower] += share * (1 - place + lower)
        target[upper] += share * (place - lower)
    return target


class Reference:
    def __init__(self, agent):
        tensors, self.config, self.updates = state_of(agent).learner.tensors(), agent.config, 0
        self.actor = network(tensors, "actor")
        self.critics = nn.ModuleList(network(tensors, "critics", member) for member in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.temperature = nn.ParameterList([torch.tensor(math.log(0.01), dtype=torch.float64)])
        rates = self.config.actor_lr, self.config.critic_lr, self.config.actor_lr
        self.adam = {
            owner: torch.optim.Adam(owner.parameters(), rate)
            for owner, rate in zip((self.actor, self.critics, self.temperature), rates, strict=True)
        }

    def descend(self, owner, loss):
        self.adam[owner].zero_grad()
        loss.backward(inputs=list(owner.parameters()))
        self.adam[owner].step()
        for layer in owner.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.data = nn.functional.normalize(layer.weight.data, dim=1)
        return loss.item()

    def act(self, obs, noise):
        mean, spread = self.actor(obs).chunk(2, 1)
        gaussian = Normal(mean, (6 * torch.tanh(spread / 6 + 0.5) - 4).exp())
        drawn = mean + gaussian.scale * noise
        squashing = TanhTransform().log_abs_det_jacobian(drawn, drawn.tanh())
        return drawn.tanh(), (gaussian.log_prob(drawn) - squashing).sum(1)

    def update(self, obs, action, reward, next_obs, terminated, noise):
        rows, temperature = len(obs), self.temperature[0].exp().item()
        self.actor.eval(), self.critics.train()
        with torch.no_grad():
            next_action, log_density = self.act(next_obs, noise)
            both = torch.cat([torch.cat([obs, action], 1), torch.cat([next_obs, next_action], 1)])
            shares = torch.stack([critic(both)[rows:].softmax(1) for critic in self.targets])
            lowest = shares[(shares @ ATOMS).argmin(0), range(rows)]
            discount = self.config.gamma * (1 - terminated)
            reward = reward - discount * temperature * log_density
            target = torch.stack(list(map(projected, lowest, reward.tolist(), discount.tolist())))
        loss = sum(nn.functional.cross_entropy(c(both)[:rows], target) for c in self.critics)
        losses = [self.descend(self.critics, loss), math.nan]

        self.updates += 1
        if self.updates % self.config.policy_delay == 0:
            self.actor.train(), self.critics.eval()
            action, log_density = self.act(obs, noise)
            values = [c(torch.cat([obs, action], 1)).softmax(1) @ ATOMS for c in self.critics]
            loss = (temperature * log_density - torch.minimum(*values)).mean()
            losses[1] = self.descend(self.actor, loss)
            wanted = 2 * Normal(0, self.config.actor_deviation).entropy()
            excess = -log_density.mean().item() - wanted
            self.descend(self.temperature, self.temperature[0].exp() * excess)
        for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            old.data.lerp_(new.data, self.config.tau)
        return losses


def test_strong_updates_as_published():
    raw = {"normalize_observations": False, "normalize_rewards": False, "reward_scale": 1}
    # Where rounding puts one sum on the other side of a ReLU, a gradient changes by far more.
    raw |= {"actor_activation": "silu", "critic_activation": "silu", "critic_lr": 2e-3}
    agent = Agent(*SPACES, "strong", buffer_size=1000, device="cpu", final_lr_share=1, **raw)
    reference, start, random = Reference(agent), Reference(agent), np.random.default_rng(0)
    for _ in range(3 * agent.config.policy_delay):
        obs, next_obs = random.normal(0, 1, (2, 128, 3)).astype(np.float32)
        action, reward = random.uniform(-1, 1, (128, 2)), random.normal(0, 1, 128)
        columns = obs, action, reward, next_obs, random.random(128) < 0.3
        noise = copy.deepcopy(state_of(agent).random).standard_normal((128, 2), np.float32)
        names = "obs", "action", "reward", "next_obs", "terminated"
        losses = agent.update(dict(zip(names, columns, strict=True)))
        expected = reference.update(*(torch.tensor(c).double() for c in (*columns, noise)))
        actual = np.float64([losses.critic, losses.actor])
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)

    ours = state_of(agent).learner.tensors()
    for i in range(len(agent.config.critic_hidden) + 1):
        for name, owner in (("critics", "critics"), ("target_critics", "targets")):
            theirs, before = (getattr(r, owner)[1][3 * i].weight for r in (reference, start))
            error = ours[f"{name}.weight{i}"][1].T - theirs
            assert error.norm() < 0.02 * (theirs - before).norm()
    assert ours["temperature.log"].item() == pytest.approx(reference.temperature[0].item())
    # What is deployed: the means, with the running statistics folded in.
    deployed = reference.actor.eval()(torch.tensor(obs).double())[:, :2].tanh().detach()
    np.testing.assert_allclose(agent.act(obs, explore=False), deployed, atol=2e-3)
    assert (deployed - start.actor.eval()(torch.tensor(obs).double())[:, :2].tanh()).std() > 0.02


def test_its_best_checkpoint_acts_as_its_export_and_explores(short_run, tmp_path):
    run = short_run("Pendulum-v1", preset="strong")
    best, obs = Agent.load(run, checkpoint="best"), np.float32([[1, 0, 0], [0, -1, 3]])
    exported = Policy(export(run, tmp_path / "policy.onnx"))(obs)
    np.testing.assert_allclose(best.act(obs, explore=False), exported, atol=1e-5)
    assert abs(best.act(obs) - exported).min() > 1e-4


def test_its_export_is_a_plain_deterministic_network(tmp_path):
    run = train("Pendulum-v1", "strong", steps=120, eval_episodes=0, out=tmp_path, device="cpu")
    file = export(run, tmp_path / "policy.onnx")
    graph, obs = onnx.load(file).graph, np.float32([[1, 0, 0], [0, -1, 3], [-1, 0, -7]])
    shapes = [tuple(each.dims) for each in graph.initializer if len(each.dims) == 2]
    widths = 3, *run.agent.config.actor_hidden, 1
    assert shapes == [pair[::-1] for pair in pairwise(widths)]
    assert len(widths) == 4
    assert max(widths) <= 256
    assert "BatchNormalization" not in {node.op_type for node in graph.node}
    np.testing.assert_allclose(Policy(file)(obs), run.agent.act(obs, explore=False), atol=1e-5)
    np.testing.assert_allclose(
        Policy(file)(obs)[0], run.agent.act(obs[0], explore=False), atol=1e-5
    )


PARTS = {
    "atoms": {"critic_atoms": 21, "normalize_rewards": True},
    "rewards": {"normalize_rewards": True},
    "batch norm": {"batch_norm": True},
    "weight norm": {"weight_norm": True},
    "no target actor": {"target_actor": False},
    "stochastic": {"stochastic_actor": True},
    "schedule": {"final_lr_share": 0.1},
    "penalty": {"saturation_penalty": 1e-3},
    "recency": {"recency": 2},
    "held actions": {"warmup_hold": 8, "warmup_steps": 7},
}
OTHERS = {
    "optimist": {"optimistic_actor": True, "critics": 3, "critic_members": [0, 2]},
    "memory": {"history": 2, "previous_action": True, "n_step": 3},
    "layer norm": {"critic_layer_norm": True, "critic_init": "normal", "critics": 1},
    "no hidden layer": {"actor_hidden": [], "critic_hidden": []},
}


def steps_of(agent, start, stop):
    for step in range(start, stop):
        obs = [math.sin(step)]
        action = agent.act(obs)
        agent.observe(obs, action, float(action[0]), [math.sin(step + 1)], step % 7 == 6, False)
        losses = agent.update()
    return losses


@pytest.mark.parametrize(
    ("first", "second"), [pair for pair in combinations(PARTS | OTHERS, 2) if pair[0] in PARTS]
)
def test_any_two_parts_combine_and_resume_exactly(tmp_path, first, second):
    agent = small_agent(**PARTS[first] | (PARTS | OTHERS)[second], steps=40)
    steps_of(agent, 0, 5)
    agent.save(tmp_path / "agent.safetensors")
    resumed = Agent.load(tmp_path / "agent.safetensors")
    assert steps_of(resumed, 5, 10) == (losses := steps_of(agent, 5, 10))
    assert math.isfinite(losses.critic)
    trained = state_of(agent).trained().actor.unit_actions
    agent.reset()
    inputs = np.float32([[0.3] * agent.config.history + [0] * agent.config.previous_action])
    np.testing.assert_allclose(agent.act([0.3], explore=False), trained(inputs)[0], atol=1e-5)


@pytest.mark.parametrize("part", ["atoms", "batch norm", "weight norm", "stochastic"])
def test_each_part_learns_on_its_own(tmp_path, part):
    run = train(Regulator, out=tmp_path, **QUICK | PARTS[part] | {"steps": 1000})
    assert evaluate(run, Regulator).mean_return > -1.5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"loss": "huber"}, "loss = huber .* critic_atoms"),
        ({"normalize_rewards": False}, "critic_atoms .* normalize_rewards"),
        ({"reward_scale": 0.1}, "normalize_rewards would undo reward_scale"),
        ({"exploration_noise": 0.3}, "stochastic_actor .* exploration_noise"),
        ({"exploration_noise": 0.1}, "stochastic_actor .* exploration_noise"),
        ({"noise_kind": "ou"}, "stochastic_actor .* noise_kind"),
        ({"ou_theta": 0.5}, "stochastic_actor .* ou_theta"),
        ({"stochastic_actor": False, "actor_deviation": 0.1}, "actor_deviation needs stochastic"),
        ({"final_lr_share": 1, "lr_decay_updates": 9}, "lr_decay_updates needs a final_lr_share"),
        ({"batch_size": 1}, "batch_norm needs a batch_size"),
    ],
)
def test_what_does_not_combine_is_refused_by_name(settings, words):
    with pytest.raises(ValueError, match=words):
        small_agent(preset="strong", **settings)


def test_batch_norm_refuses_a_given_batch_of_one():
    batch = {"obs": [[0]], "action": [[0]], "reward": [0], "next_obs": [[0]], "terminated": [0]}
    with pytest.raises(ValueError, match="batch_norm needs a batch of at least 2"):
        small_agent(batch_norm=True).update(batch)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_rewards_are_divided_by_the_deviation_of_the_discounted_return(unit):
    agent = small_agent(normalize_rewards=True, gamma=0.9, learning_starts=10**6)
    rewards, returns = unit * np.random.default_rng(0).uniform(0, 1, (30, 10)), []
    for episode in rewards:
        for step, reward in enumerate(episode):
            returns.append(episode[: step + 1] @ 0.9 ** np.arange(step, -1, -1))
            agent.observe([0], [0], reward, [0], False, step == 9)
    assert np.std(returns) > max(returns) / 5
    assert state_of(agent).experience.reward_divisor == pytest.approx(np.std(returns))
    agent.observe([0], [0], 100 * unit, [0], True, False)
    assert state_of(agent).experience.reward_divisor == pytest.approx(20 * unit)


def test_a_glitch_does_not_set_the_scale_of_the_rewards(tmp_path):
    env = partial(Regulator, glitches={"400": {"reward": -1e9}})
    with pytest.warns(UserWarning, match="outlier"):
        run = train(env, out=tmp_path, **QUICK | PARTS["rewards"] | {"eval_env": Regulator})
    assert evaluate(run, Regulator).mean_return > -1.5


def test_the_learning_rates_fall_over_the_run_as_first_planned(short_run):
    def rates(run):
        return [each.rate.item() for each in state_of(run.agent).learner.optimizers.values()]

    halfway = {"callback": lambda progress: progress.step < 210, "steps": 370}
    run = short_run("Pendulum-v1", final_lr_share=0.1, critic_lr=1e-3, **halfway)
    assert rates(run) == pytest.approx([3e-4 * 0.55, 1e-3 * 0.55])
    assert rates(short_run(steps=500, resume=True)) == pytest.approx([3e-5, 1e-4])


def test_recency_draws_newer_rows_more_often_also_when_the_ring_has_wrapped():
    agent = small_agent(buffer_size=100, learning_starts=10**6)
    for step in range(130):
        agent.observe([step], [0], 0, [0], True, False)
    buffer = state_of(agent).experience.buffer
    steps = buffer.take(buffer.draw(np.random.default_rng(0), 100_000, 1))[:, 0]
    shares = np.histogram(steps, [30, 55, 80, 105, 130])[0] / len(steps)
    assert shares == pytest.approx(np.array([1, 3, 5, 7]) / 16, abs=0.01)


@pytest.mark.parametrize("own", [(0, 0), (0, 60), (20, 40), (30, 90)])
def test_without_a_logged_share_logs_get_their_share_of_the_buffer(tmp_path, own):
    """Own steps come after each of two logs, and the last case overwrites part of the first."""
    agent, is_logged = small_agent(buffer_size=150, learning_starts=10**6, logged_share=0), []
    for count in own:
        rows, zeros = len(is_logged) + np.arange(20), np.zeros(20)
        numbers = dict.fromkeys(("action", "reward", "terminated"), zeros)
        agent.add_data({"obs": rows, "next_obs": rows, **numbers})
        for step in rows[-1] + 1 + np.arange(count):
            agent.observe([step], [0], 0, [0], True, False)
        is_logged += [True] * 20 + [False] * count
    agent.save(tmp_path / "agent.safetensors")
    buffer = state_of(Agent.load(tmp_path / "agent.safetensors")).experience.buffer
    drawn = buffer.take(buffer.draw(np.random.default_rng(0), 400_000, 1))[:, 0].astype(int)
    shares, is_logged = np.bincount(drawn)[-150:] / len(drawn), np.array(is_logged[-150:])
    expected = np.full(len(is_logged), 1 / len(is_logged))
    expected[~is_logged] *= (2 * np.arange(sum(own)) + 1) / max(sum(own), 1)
    assert shares == pytest.approx(expected, abs=1e-3)


def test_ou_noise_starts_from_zero_after_held_warm_up_actions():
    noise = {"noise_kind": "ou", "exploration_noise": 0, "learning_starts": 10**6}
    agent = small_agent(warmup_hold=32, warmup_steps=3, **noise)
    for _ in range(3):
        agent.observe([0], agent.act([0]), 0, [0], False, False)
    assert agent.act([0]) == agent.act([0], explore=False)


def test_a_random_action_is_held_for_k_steps_with_a_chance_of_one_in_k():
    agent = small_agent(warmup_hold=3, warmup_steps=10**6)
    actions = np.ravel([agent.act([0]) for _ in range(6000)])
    lengths = np.diff(np.flatnonzero(np.diff(actions)))
    shares = np.bincount(lengths)[1:] / len(lengths)
    assert shares == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.025)
    learning = small_agent(warmup_hold=3)
    assert np.diff(np.ravel([learning.act([0]) for _ in range(50)])).all()


@pytest.mark.parametrize("unit", [1e-4, 1e3])
@pytest.mark.parametrize(("memory", "longest"), [(0, 1), (0.9, 5), (0.999, 32)])
def test_an_action_is_held_for_at_most_half_the_plants_time_constant(unit, memory, longest):
    agent, reading, actions = small_agent(warmup_hold=32, warmup_steps=10**6), 0, []
    for draw in np.random.default_rng(0).normal(size=6000):
        reading = memory * reading + draw
        actions.append(agent.act([1 + unit * reading])[0])
    lengths = np.diff(np.flatnonzero(np.diff(actions[2000:])))
    assert lengths.max() == pytest.approx(longest, rel=0.25)


@pytest.fixture
def old_config(tmp_path):
    """As a run of the first release wrote it."""
    stored = Path(__file__).parents[1] / "compatibility" / "version1" / "run" / "config.toml"
    old = {"preset": "strong", "critic_layer_norm": True, "n_step": 3}
    (file := tmp_path / "old.toml").write_text(
        tomli_w.dumps(tomllib.loads(stored.read_text()) | old)
    )
    return file


def test_a_whole_config_of_the_first_release_means_its_own_recipe(short_run, old_config, tmp_path):
    config = short_run(config=old_config).agent.config
    classic = short_run(config=old_config, preset="td3", out=tmp_path / "classic").agent.config
    assert config.model_dump() == classic.model_dump() | {"preset": "strong"}
    assert (config.critic_layer_norm, config.n_step, config.critic_atoms) == (True, 3, 1)
    assert (config.batch_norm, config.target_actor, config.final_lr_share) == (False, True, 1)
    again = short_run(config=tmp_path / "run" / "config.toml", out=tmp_path / "again")
    assert again.agent.config == config


def test_a_preset_that_is_written_by_hand_means_todays(short_run, tmp_path):
    (tmp_path / "mine.toml").write_text('preset = "strong"\nn_step = 3\ngamma = 0.98\n')
    config = short_run("Pendulum-v1", config=tmp_path / "mine.toml").agent.config
    assert (config.critic_atoms, config.batch_norm, config.critic_layer_norm) == (101, True, False)
