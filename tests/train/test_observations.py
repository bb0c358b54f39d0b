"""Who sees which observations, and how they are scaled."""

import gymnasium
import numpy as np
import pandas
import pytest
import torch
from agents import small_agent, stored
from graphs import normal
from gymnasium.spaces import Box, Dict
from toy_envs import Sampled

from td3_serve import Policy, Runner
from td3_train import evaluate, export
from td3_train._agent.agent import state_of


def terms(**sizes):
    return Dict({name: Box(-1, 1, (size,)) for name, size in sizes.items()})


@pytest.mark.parametrize(
    "names", [("state", "privileged_state"), ("policy", "critic"), ("actor", "critic")]
)
def test_by_the_usual_names_the_export_takes_only_the_actors_part(short_run, names, capsys):
    env = Sampled(terms(**dict(zip(names, (48, 123), strict=True))))
    run = short_run(env, normalize_observations=True)
    assert f"The actor sees '{names[0]}'" in capsys.readouterr().err
    policy, obs = Policy(export(run, run.path / "p.onnx")), env.reset(seed=0)[0]
    assert policy.contract.observation_terms == {names[0]: slice(0, 48)}
    for given in (obs, {names[0]: obs[names[0]]}):
        np.testing.assert_allclose(
            Runner(policy).step(obs[names[0]]), run.agent.act(given, explore=False), atol=1e-5
        )
    assert evaluate(policy, env, episodes=2).returns == pytest.approx(
        evaluate(run, env, episodes=2).returns
    )


def first_batch(agent, monkeypatch):
    batches = []
    monkeypatch.setattr(state_of(agent).learner, "descend", lambda batch, *_: batches.append(batch))
    agent.update()
    return [each[0].tolist() for each in batches[0].given() if each.ndim == 2]


@pytest.mark.parametrize(
    ("settings", "actors", "critics"),
    [
        ({}, [1, 2, 3, 4], [1, 2, 3, 4]),
        ({"actor_observations": "arm"}, [1, 2], [1, 2, 3, 4]),
        (
            {"actor_observations": ["goal", "arm.q"], "critic_observations": "load,arm"},
            [1, 3],
            [1, 2, 4],
        ),
        ({"critic_observations": "goal"}, [1, 2, 3, 4], [3]),
        ({"actor_observations": "goal", "critic_observations": "goal"}, [3], [3]),
        ({"actor_observations": "goal", "history": 2}, [3, 3], [3, 3, 1, 2, 4]),
    ],
)
def test_each_network_gets_its_own_terms(monkeypatch, settings, actors, critics):
    space = Dict(arm=terms(q=1, v=1), goal=Box(0, 9, (1,)), load=Box(0, 9, (1,)))
    agent = small_agent(space, executor="torch", **settings)
    obs = {"load": [4], "goal": [3], "arm": {"v": [2], "q": [1]}}
    agent.observe(obs, [0], 0, obs, False, False)
    assert first_batch(agent, monkeypatch) == [actors, critics, [0], actors, critics]


def test_a_term_that_is_not_there_is_named():
    with pytest.raises(
        ValueError, match=r"actor_observations.*no term 'stat'.*Did you mean 'state'"
    ):
        small_agent(terms(state=1, other=1), actor_observations="stat")
    with pytest.raises(ValueError, match="one array"):
        small_agent(critic_observations="state")


def test_names_may_be_given_for_the_actors_part_alone(short_run):
    env = Sampled(terms(state=2, privileged_state=3))
    run = short_run(env, observation_names=["state.x", "state.y"])
    assert Policy(export(run, run.path / "p.onnx")).contract.observation_names == [
        "state.x",
        "state.y",
    ]


def test_critics_learn_from_what_only_they_see():
    """The reward is a privileged number, so without it their loss stays at its variance."""

    def loss(**settings):
        agent = small_agent(
            terms(state=1, privileged_state=1), gamma=0, critic_lr=1e-2, batch_size=64, **settings
        )
        obs = {"state": normal(500, 1), "privileged_state": normal(500, 1, seed=1)}
        log = {
            "action": np.zeros(500),
            "reward": obs["privileged_state"],
            "terminated": np.ones(500),
        }
        agent.add_data(log | {"obs": obs, "next_obs": obs})
        assert len(stored(agent, "obs")[0][0]) == 1
        return np.mean([agent.update().critic for _ in range(200)][-20:])

    assert loss() < 0.05 < 1.5 < loss(critic_observations="state")


def with_a_constant(value):
    env, space = gymnasium.make("Pendulum-v1"), Box(-np.inf, np.inf, (4,))
    return type(
        "Padded",
        (gymnasium.ObservationWrapper,),
        {"observation": lambda _, obs: np.float32([*obs, value]), "observation_space": space},
    )(env)


@pytest.mark.filterwarnings("ignore:wrappers may change")
@pytest.mark.parametrize(("value", "reading"), [(0, 0.001), (1e5, 1.01e5)])
def test_an_element_that_was_constant_has_no_effect_and_is_named(short_run, value, reading):
    run = short_run(
        with_a_constant(value),
        preset="tiny",
        steps=300,
        observation_names=["cos", "sin", "speed", "spare"],
    )
    with pytest.warns(
        UserWarning, match="constant in training, so the policy ignores them: 'spare'"
    ):
        policy = Policy(export(run, run.path / "p.onnx"))
    np.testing.assert_array_equal(policy([[1, 0, 0, reading]]), policy([[1, 0, 0, value]]))


def normalized(rows, **settings):
    agent = small_agent(
        Box(-np.inf, np.inf, rows.shape[1:]), normalize_observations=True, **settings
    )
    zeros = np.zeros(len(rows))
    agent.add_data(
        {"obs": rows, "next_obs": rows, "action": zeros, "reward": zeros, "terminated": zeros}
    )
    return state_of(agent).experience.scaling.normalizer()(rows)


@pytest.mark.parametrize(("rest", "size"), [(0, 1), (0, 500), (30, -5)])
def test_a_rare_event_is_not_blown_up_while_a_small_signal_is_scaled_up(rest, size):
    rare = rest + size * (np.arange(2000) % 100 == 50)
    set_point = 1e-3 * np.repeat(normal(20), 100)
    rows = np.float32([rare, 2e-3 * normal(2000), set_point]).T
    assert np.abs(normalized(rows)[:, 0]).max() == pytest.approx(1, abs=0.02)
    assert normalized(rows).std(0)[1:] == pytest.approx([1, 1], rel=0.01)
    assert np.abs(normalized(rows, observation_min_std=0)[:, 0]).max() > 9


def test_ants_contact_forces_weigh_no_more_when_normalised_than_raw(short_run):
    run = short_run(
        "Ant-v5", steps=2000, warmup_steps=1990, eval_episodes=0, normalize_observations=True
    )
    raw = np.float32(stored(run.agent, "obs")[0])
    is_rare = (raw == 0).mean(0) > 0.95
    scaled = state_of(run.agent).experience.scaling.normalizer()(raw)
    assert is_rare.sum() > 40
    assert (scaled.var(0)[is_rare] <= raw.var(0)[is_rare] * 1.001).all()
    unguarded = normalized(raw, observation_min_std=0)
    assert scaled.var(0)[is_rare].sum() < 0.1 * unguarded.var(0)[is_rare].sum()


def test_the_statistics_follow_the_batches_that_update_is_given():
    agent = small_agent(
        normalize_observations=True, gamma=0, actor_lr=1e-2, critic_lr=1e-2, critic_hidden=[64]
    )
    for seed in range(400):
        obs, action = 1000 + normal(64, 1, seed=seed), np.tanh(normal(64, seed=seed))
        reward = -((action - 0.5 * np.tanh(obs[:, 0] - 1000)) ** 2)
        agent.update(
            {
                "obs": obs,
                "action": action,
                "reward": reward,
                "next_obs": obs,
                "terminated": np.ones(64),
            }
        )
    actions = agent.act(torch.tensor([[999.0], [1001]]), explore=False)
    assert actions.ravel().tolist() == pytest.approx([-0.38, 0.38], abs=0.15)


@pytest.mark.parametrize("jitter", [[0, 1e-17], [1, np.nextafter(np.float32(1), 2)]])
def test_an_element_that_only_rounding_changes_counts_as_constant(jitter):
    agent = small_agent(normalize_observations=True)
    for step in range(50):
        agent.observe([jitter[step % 2]], [0], 0, [jitter[0]], False, False)
    assert agent.act([jitter[0] + 0.001], explore=False) == agent.act(jitter[:1], explore=False)


def test_a_star_gives_the_actor_everything():
    agent = small_agent(terms(state=2, privileged_state=3), actor_observations="*")
    assert state_of(agent).interface.actor_observations.size == 5


def test_labels_bind_by_name_in_a_batch_and_beside_privileged_terms():
    agent, rows = small_agent(Box(-9, 9, (3,)), observation_names=["x", "y", "z"]), normal(2, 3)
    frame = pandas.DataFrame(rows, columns=["x", "y", "z"])[["z", "x", "y"]]
    for given in (frame, [row for _, row in frame.iterrows()]):
        np.testing.assert_array_equal(
            agent.act(given, explore=False), agent.act(rows, explore=False)
        )
    agent = small_agent(
        terms(state=2, privileged_state=1), observation_names=["state.x", "state.y"]
    )
    labelled = {"state": pandas.Series({"y": 2.0, "x": 1.0}), "privileged_state": [0]}
    batch = {"state": [[1, 2], [0, 0]], "privileged_state": [[0], [0]]}
    assert agent.act(labelled, explore=False) == pytest.approx(agent.act(batch, explore=False)[0])
