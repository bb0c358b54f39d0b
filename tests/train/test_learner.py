"""The update, against a plain reference that shares no code or settings with it."""

import copy

import numpy as np
import pytest
import torch
from agents import box, set_output, small_agent
from gymnasium.spaces import Box
from torch import nn

from td3_train import Agent, TrainingError
from td3_train._agent.agent import state_of
from td3_train._learn.learner import Batch

PUBLISHED = {
    "widths": (256, 256),
    "critic_widths": (256, 256),
    "critic_activation": nn.ReLU,
    "critics": 2,
    "layer_norm": False,
    "huber": False,
    "gamma": 0.99,
    "tau": 0.005,
    "delay": 2,
    "noise": 0.2,
    "lr": 3e-4,
    "targets_always": False,
    "oparl": False,
}
VARIANTS = {
    "td3": {},
    "huber": {"huber": True},
    "tiny": {
        **{"widths": (64,), "critic_widths": (64, 64), "lr": 1e-3, "gamma": 0.98, "tau": 0.02},
        **{"delay": 10, "targets_always": True, "layer_norm": True},
    },
    "compact": {"widths": (256, 128), "critic_widths": (256, 128), "lr": 1e-3},
    "ddpg": {"critics": 1, "noise": 0, "delay": 1},
    "oparl": {"critics": 5, "critic_activation": nn.SiLU, "oparl": True},
    "layer norm": {"layer_norm": True},
}


def sequential(widths, activation, pairs, layer_norm=False):
    layers = []
    for inputs, outputs, (weight, bias) in zip(widths[:-1], widths[1:], pairs, strict=True):
        layer = nn.Linear(inputs, outputs).double()
        layer.load_state_dict({"weight": weight, "bias": bias})
        norm = nn.LayerNorm(outputs, elementwise_affine=False) if layer_norm else nn.Identity()
        layers += [layer, norm, activation()]
    return nn.Sequential(*layers[:-2])


def as_actor(network, s):
    return sequential((3, *s["widths"], 2), nn.ReLU, network.layers).append(nn.Tanh())


def as_critics(network, s):
    widths = (5, *s["critic_widths"], 1)
    assert len(network.layers[0][0]) == s["critics"]
    members = ([(w[i].T, b[i, 0]) for w, b in network.layers] for i in range(s["critics"]))
    return nn.ModuleList(
        sequential(widths, s["critic_activation"], pairs, s["layer_norm"]) for pairs in members
    )


class Reference:
    def __init__(self, learner, s):
        self.s, self.updates = s, 0
        self.actor, self.critics = as_actor(learner.actor, s), as_critics(learner.critics, s)
        self.target_actor, self.optimistic_actor = (
            copy.deepcopy(self.actor),
            copy.deepcopy(self.actor),
        )
        self.target_critics = copy.deepcopy(self.critics)
        trained = (self.actor, self.optimistic_actor, self.critics)
        self.adam = {
            network: torch.optim.Adam(network.parameters(), s["lr"]) for network in trained
        }

    def descend(self, network, loss):
        self.adam[network].zero_grad()
        loss.backward()
        self.adam[network].step()
        return loss.item()

    def update(self, obs, action, reward, next_obs, terminated, noise):
        s = self.s

        def q(critics, o, a):
            return torch.stack([critic(torch.cat([o, a], 1))[:, 0] for critic in critics])

        with torch.no_grad():
            smoothed = (self.target_actor(next_obs) + (s["noise"] * noise).clamp(-0.5, 0.5)).clamp(
                -1, 1
            )
            future = q(self.target_critics, next_obs, smoothed).min(0).values
            target = reward + s["gamma"] * (1 - terminated) * future
        error = (q(self.critics, obs, action) - target).abs()
        each = torch.where(error < 1, error**2 / 2, error - 0.5) if s["huber"] else error**2
        critic_loss, actor_loss = self.descend(self.critics, each.mean(1).sum()), None

        self.updates += 1
        if self.updates % s["delay"] == 0:
            values = q(self.critics, obs, self.actor(obs))
            actor_loss = self.descend(
                self.actor, -(values.min(0).values if s["oparl"] else values[0]).mean()
            )
            if s["oparl"]:
                values = q(self.critics, obs, self.optimistic_actor(obs))
                self.descend(self.optimistic_actor, -values.max(0).values.mean())
        if self.updates % s["delay"] == 0 or s["targets_always"]:
            for slow, fast in (self.target_actor, self.actor), (self.target_critics, self.critics):
                for old, new in zip(slow.parameters(), fast.parameters(), strict=True):
                    old.data = (1 - s["tau"]) * old.data + s["tau"] * new.data
        return critic_loss, actor_loss


@pytest.mark.parametrize("preset", VARIANTS)
@pytest.mark.parametrize("executor", ["auto", "torch"])
def test_each_preset_updates_as_published(preset, executor):
    s = PUBLISHED | VARIANTS[preset]
    agent = Agent(
        Box(-9, 9, (3,)),
        box([-2, 0], [2, 10]),
        preset.replace("layer norm", "td3"),
        critic_layer_norm=s["layer_norm"],
        buffer_size=1000,
        device="cpu",
        executor=executor,
    )
    learner, random = state_of(agent).learner, np.random.default_rng(0)
    reference, start = Reference(learner, s), Reference(learner, s)

    seen = np.zeros((0, 3))
    for _ in range(2 * s["delay"]):
        obs, next_obs = random.normal(0, 2, (2, 32, 3)).astype(np.float32)
        unit, reward, terminated = (
            random.uniform(-1, 1, (32, 2)),
            random.normal(0, 2, 32),
            random.random(32) < 0.3,
        )
        noise = copy.deepcopy(state_of(agent).random).standard_normal((32, 2), np.float32)
        batch = {
            "obs": obs,
            "action": unit * [2, 5] + [0, 5],
            "reward": reward,
            "next_obs": next_obs,
        }
        losses = agent.update(batch | {"terminated": terminated})
        if agent.config.normalize_observations:
            seen = np.concatenate([seen, obs])
            obs, next_obs = ((x - seen.mean(0)) / seen.std(0) for x in (obs, next_obs))
        columns = (obs, unit, reward, next_obs, terminated, noise)
        expected = reference.update(*(torch.tensor(c, dtype=torch.float64) for c in columns))
        np.testing.assert_allclose(
            np.float64([losses.critic, losses.actor]), np.float64(expected), rtol=1e-4, atol=1e-6
        )

    flat = nn.utils.parameters_to_vector
    for name in ["actor", "critics", "target_actor", "target_critics"] + ["optimistic_actor"] * s[
        "oparl"
    ]:
        ours = (as_critics if "critics" in name else as_actor)(getattr(learner, name), s)
        ours, theirs, before = (
            flat(n.parameters()) for n in (ours, getattr(reference, name), getattr(start, name))
        )
        # Against how far it moved: a weight that stood still must not pass for nearly right.
        assert (ours - theirs).norm() < 0.01 * (theirs - before).norm(), name


@pytest.mark.parametrize("executor", ["auto", "torch"])
def test_layer_norm_takes_out_a_layers_scale_and_offset(executor):
    agents = [small_agent(critic_layer_norm=True, executor=executor) for _ in range(2)]
    weight, bias = state_of(agents[1]).learner.critics.layers[0]
    weight.data *= 7
    bias.data.mul_(7).add_(3)
    step = {"obs": [[0]], "action": [[0]], "reward": [1], "next_obs": [[0]], "terminated": [True]}
    first, second = (agent.update(step).q_value for agent in agents)
    assert first == pytest.approx(second, rel=1e-3)


def sampled_targets(agent):
    state = state_of(agent)
    batch, _ = state.executor.batch(state.experience.buffer.take([0] * 4), None, np.zeros((4, 1)))
    targets, values = [], state.learner.values
    values.loss = lambda outputs, target: targets.append(target) or 0 * outputs.sum()
    state.learner.learn_values(Batch(*map(torch.tensor, batch.given())), torch.zeros(4, 1))
    del values.loss
    return targets[0].tolist()


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"),
    [(False, True, 6), (True, False, 1), (True, True, 1), (False, False, 6)],
)
def test_only_termination_stops_the_bootstrap(terminated, truncated, target):
    agent = small_agent(gamma=0.5)
    set_output(state_of(agent).learner.target_critics, 10)
    agent.observe([0], [0], 1.0, [1], terminated, truncated)
    assert sampled_targets(agent) == [target] * 4


def test_reward_scale_scales_the_reward_alone():
    agent = small_agent(gamma=0.5, reward_scale=3)
    set_output(state_of(agent).learner.target_critics, 10)
    agent.observe([0], [0], 1.0, [1], False, False)
    assert sampled_targets(agent) == [8] * 4


def test_target_noise_is_per_row_and_dimension_and_stays_in_bounds(monkeypatch):
    agent = small_agent(
        action_space=box([-1, 0, 0], [1, 1, 1]), batch_size=2000, target_noise=0.4, executor="torch"
    )
    set_output(state_of(agent).learner.target_actor, np.arctanh(0.6))
    seen, original = [], state_of(agent).learner.target_actions
    monkeypatch.setattr(
        state_of(agent).learner, "target_actions", lambda *a: seen.append(original(*a)) or seen[-1]
    )
    agent.observe([0], [0, 0, 0], 1.0, [1], False, False)
    agent.update()
    unit = seen[0][0].numpy()
    np.testing.assert_allclose([unit.min(0), unit.max(0)], [[0.1] * 3, [1] * 3], atol=1e-6)
    np.testing.assert_allclose(np.median(unit, axis=0), 0.6, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(unit.T), np.eye(3), atol=0.08)


def fed(**settings):
    agent, random = small_agent(**settings), np.random.default_rng(0)
    for obs, action, reward in random.uniform(-1, 1, (40, 3)):
        agent.observe([obs], [action], reward, [obs], False, False)
    return agent


def critic_tensors(agent, member):
    return torch.cat(
        [t[member].ravel() for t in state_of(agent).learner.critics.parameters()]
    ).detach()


def test_oparl_critics_start_normal_with_zero_biases():
    agent = Agent(Box(-1, 1, (60,)), Box(-1, 1, (4,)), "oparl", buffer_size=256)
    for weight, bias in state_of(agent).learner.critics.layers:
        assert weight.std().item() == pytest.approx(1 / (2 * weight.shape[1] ** 0.5), rel=0.06)
        assert weight.abs().max() > 2.5 * weight.std()  # a uniform one ends at 1.73
        assert not bias.any()


def test_the_optimistic_actor_is_overwritten_at_intervals():
    agent = fed(preset="oparl", optimistic_reset=6)
    learner, same = state_of(agent).learner, []
    for _ in range(13):
        agent.update()
        same.append(torch.equal(learner.actor.layers[0][0], learner.optimistic_actor.layers[0][0]))
    assert [n for n, equal in enumerate(same, start=1) if equal] == [1, 6, 7, 12, 13]


def test_members_that_are_not_chosen_neither_count_nor_move():
    agent = fed(preset="oparl", gamma=1)
    for _ in range(4):
        agent.update()
    agent.choose_critics([3, 1])
    before = [critic_tensors(agent, i) for i in range(5)]
    for _ in range(4):
        agent.update()
    assert [i for i in range(5) if not torch.equal(critic_tensors(agent, i), before[i])] == [1, 3]

    targets = sampled_targets(agent)
    state_of(agent).learner.target_critics.layers[-1][1].data[0] -= 100
    assert sampled_targets(agent) == targets
    agent.choose_critics()
    assert max(sampled_targets(agent)) < -90
    with pytest.raises(ValueError, match="from 0 to 4"):
        agent.choose_critics([5])


def test_a_snapshot_brings_back_only_its_members():
    agent = fed(preset="oparl")
    agent.update()
    snapshot = agent.snapshot_critics([0, 2])
    before = copy.deepcopy(state_of(agent).learner.tensors())
    for _ in range(4):
        agent.update()
    agent.restore_critics(snapshot)
    for name, tensor in state_of(agent).learner.tensors().items():
        if "critics.weight" in name and tensor.ndim:
            assert [i for i in range(5) if torch.equal(tensor[i], before[name][i])] == [0, 2], name


def test_divergence_stops_before_it_reaches_the_weights():
    agent = fed(reward_scale=1e30)
    before = critic_tensors(agent, 0)
    with pytest.raises(TrainingError, match="diverged"):
        agent.update(
            {"obs": [[0]], "action": [[0]], "reward": [1], "next_obs": [[0]], "terminated": [0]}
        )
    assert torch.equal(critic_tensors(agent, 0), before)
