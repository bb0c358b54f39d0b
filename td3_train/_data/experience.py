"""From a batch of envs' steps to the replay buffer's rows."""

import warnings
from dataclasses import astuple
from typing import Any

import numpy as np

from td3_serve._shared.observation import Doubles, Floats
from td3_train._actor.actor import Inputs
from td3_train._actor.history import History
from td3_train._actor.normalizer import Normalizer
from td3_train._arrays import HOST, Device, Indices, Rows, device_of
from td3_train._config.schema import Config, keeps_successors
from td3_train._data.buffer import Fields, ReplayBuffer
from td3_train._data.data_checks import joins
from td3_train._data.first_steps import FirstSteps
from td3_train._data.hindsight import Hindsight
from td3_train._data.noise import noise_deviations
from td3_train._data.returns import ReturnStatistics
from td3_train._data.scaling import Scaling
from td3_train._data.windows import Windows
from td3_train._envs.batch import Steps
from td3_train._envs.goals import Goals
from td3_train._envs.interface import Interface
from td3_train._envs.spaces import magnitude
from td3_train._run.checkpoint import Arrays, Checkpoint, within

# A checkpoint holds the buffer in pieces of this many bytes, and reads one at a time.
_PIECE_BYTES = 16 << 20
_EPISODES_AT_ONCE = 4096
# Rows from which the returns are estimated anew, after a glitch has spoilt their statistics.
_RECOUNTED_ROWS = 4096


def _pieces(rows: Floats) -> Arrays:
    length = max(_PIECE_BYTES // (4 * rows.shape[1]), 1)
    return {f"buffer.{at}": rows[at : at + length] for at in range(0, len(rows), length)}


def _shared_columns(inputs: Inputs, interface: Interface) -> list[slice]:
    """The runs of the actor's inputs that the critics see too."""
    terms = inputs.observations.places
    hidden = set(inputs.observations.columns(terms.keys() - (interface.critic_terms or terms)))
    edges = np.flatnonzero(
        np.diff([False, *(each not in hidden for each in inputs.columns), False])
    )
    return [slice(*run) for run in edges.reshape(-1, 2).tolist()]


class Experience:
    """The buffer, how its rows are scaled, and the episodes that are still running.

    The field "obs" has the actor's inputs, and "critic_obs" what only the critics see, both raw.
    "successor" has the actor's inputs one step on, if those are needed and "next_obs" is later.
    """

    def __init__(self, config: Config, interface: Interface, device: Device) -> None:
        self._config, self._actions = config, interface.actions
        self.inputs = Inputs.of(config, interface)
        self._actors, size = self.inputs.observations.size, interface.stored_observations.size
        self.shared_columns = _shared_columns(self.inputs, interface)
        self.critic_input_size = (
            size - self._actors + sum(c.stop - c.start for c in self.shared_columns)
        )
        # For each column of a field, its element of the observation, or -1.
        seen = {"obs": self.inputs.columns, "critic_obs": list(range(self._actors, size))}
        elements = seen | {"successor": self.inputs.columns * keeps_successors(config)}
        elements |= {"action": [-1] * interface.actions.size, "return": [-1]}
        elements |= {f"next_{name}": each for name, each in seen.items()} | {"discount": [-1]}
        self._elements = np.array([element for each in elements.values() for element in each])
        widths = {name: len(each) for name, each in elements.items() if each}
        self.buffer = ReplayBuffer(config.buffer_size, widths, device, config.logged_share)
        self.scaling = Scaling(size, config)
        self.sensor_noise = noise_deviations(config, interface)
        self.first_steps = FirstSteps(self._actors, interface.actions.size)
        self.returns = ReturnStatistics() if config.normalize_rewards else None
        self.history, self.windows, self.hindsight = self._episodes(0)
        # For `her`. Whoever has the env sets it.
        self.goals: Goals | None = None
        # The statistics' count and the rewards' divisor that they are of, or None if out of date.
        self._normalizers_at: float | None = None
        self._normalizers_by: float | None = None
        self._without_rewards: Normalizer | None = None
        self._normalizers: tuple[Normalizer | None, Normalizer | None] = None, None
        self._warned_of_bounds = False

    def _episodes(self, count: int) -> tuple[History, Windows, Hindsight | None]:
        windows = Windows(self._config.n_step, self._config.gamma, self.buffer)
        windows.reserve(count)
        hindsight = None
        if self._config.her:
            hindsight = Hindsight(self._config, self.buffer.columns, self._elements)
        return self.inputs.history(count), windows, hindsight

    def reserve(self, count: int) -> None:
        self.history.reserve(count)
        self.windows.reserve(count)

    def normalizers(self) -> tuple[Normalizer | None, Normalizer | None]:
        """For whole rows of the buffer, and for the actor's inputs. None would change nothing."""
        scaling = self.scaling
        count = scaling.statistics.total if self._config.normalize_observations is True else 0
        if self._normalizers_at != count:
            self._normalizers_at, self._normalizers_by = count, None
            by_element = scaling.normalizer()
            self._without_rewards = whole = by_element and by_element.picked(self._elements)
            self._normalizers = whole, whole and whole.picked(self.buffer.columns["obs"])
        if self._normalizers_by != (divisor := self.reward_divisor):
            self._normalizers_by = divisor
            self._normalizers = self._with_rewards(divisor), self._normalizers[1]
        return self._normalizers

    @property
    def reward_divisor(self) -> float:
        scaling, returns = self.scaling, self.returns
        return returns.divisor(scaling.largest_reward) if returns else scaling.reward_divisor

    def _with_rewards(self, divisor: float) -> Normalizer | None:
        scaling, column = self.scaling, self.buffer.columns["return"]
        if divisor == 1 and not scaling.clips_rewards:
            return self._without_rewards
        before = self._without_rewards or Normalizer.identity(len(self._elements))
        normalizer = Normalizer(before.mean, before.divisor.copy(), before.limit.copy())
        normalizer.divisor[column] = divisor
        if scaling.clips_rewards:
            normalizer.limit[column] = scaling.peak_reward / divisor
        return normalizer

    def sample(self, most: int, of_newest: int | None = None) -> Floats:
        """Distinct rows of the buffer, on the host. It draws on no random state."""
        buffer, random = self.buffer, np.random.default_rng(self.buffer.added)
        among = min(of_newest or len(buffer), len(buffer))
        ages = random.choice(among, min(most, among), replace=False)
        buffer.flush()
        places = buffer.device.put((buffer.added - 1 - ages) % buffer.capacity)
        return HOST.put(buffer.take(places))  # type: ignore[no-any-return]

    def review(self, has_learnt: bool, rows: Floats | None = None) -> None:
        """Of the scaling: on these rows of single steps, or else on some of the buffer's."""
        config, at, end = self._config, self.buffer.columns, self.inputs.frames * self._actors
        steps = 1 if rows is not None else (config.gamma ** np.arange(config.n_step)).sum()
        newest_frame = slice(end - self._actors, end)

        def draw(most: int) -> Doubles:
            some = (self.sample(most) if rows is None else rows).astype(float)
            theirs, rewards = some[:, at.get("critic_obs", slice(0))], some[:, at["return"]] / steps
            return np.hstack([some[:, newest_frame], theirs, rewards])

        self.scaling.review(draw, has_learnt)
        self._normalizers_at = None
        # A reward that was cut at the alarm counts as ten times the largest.
        if self.returns and self.returns.peak_reward > 100 * self.scaling.largest_reward:
            self._recount_returns(self.sample(_RECOUNTED_ROWS) if rows is None else rows, steps)

    def _recount_returns(self, rows: Floats, steps: float) -> None:
        """A glitch was counted before it could be told from the rest. A row sums `steps` rewards.

        The buffer does not know its episodes, so rows that were drawn at random stand for one.
        """
        at = self.buffer.columns
        rewards, discounts = rows[:, at["return"].start], rows[:, at["discount"].start]
        is_meant = abs(rewards) <= 10 * steps * self.scaling.largest_reward
        self.returns = returns = ReturnStatistics()
        returns.add_in_a_row((rewards * is_meant).tolist(), discounts.tolist())
        returns.peak_reward = min(returns.peak_reward, self.scaling.largest_reward)
        self.windows.forget_discounted()

    def count_single_steps(self, batch: Steps) -> None:
        """Towards the returns, as if each reward went on until a termination."""
        if self.returns:
            most = self.scaling.peak_reward if self.scaling.clips_rewards else np.inf
            rewards = batch.reward * (abs(batch.reward) <= most)
            horizon = 1 / np.maximum(1 - self._config.gamma * ~batch.terminated, 1e-3)
            self.returns.add((rewards * horizon).tolist(), rewards.tolist())

    def to_unit(self, actions: Rows) -> Rows:
        unit = self._actions.clip_unit(self._actions.to_unit(actions))
        return device_of(unit).cast(unit, "float32")

    def point_out_other_units(self, actions: Rows) -> None:
        if not self._warned_of_bounds and abs(self._actions.to_unit(actions)).max() > 1.001:
            self._warned_of_bounds = True
            warnings.warn(
                "an action lies outside the action space, and is stored clipped. "
                "Are the actions in the env's units?",
                stacklevel=2,
            )

    def fields(self, steps: Steps, history: History) -> Fields:
        """Of single steps, without their return and discount."""
        envs, actors, unit = steps.envs, self._actors, self.to_unit(steps.action)
        inputs = history.inputs(envs, steps.obs[:, :actors])
        history.advance(envs, inputs, unit)
        next_inputs = history.inputs(envs, steps.next_obs[:, :actors])
        fields = {"obs": inputs, "action": unit, "next_obs": next_inputs}
        if "successor" in self.buffer.columns:
            fields["successor"] = next_inputs
        if "critic_obs" in self.buffer.columns:
            fields["critic_obs"] = steps.obs[:, actors:]
            fields["next_critic_obs"] = steps.next_obs[:, actors:]
        return fields

    def add(self, steps: Steps, step: int) -> None:
        """`step` is the first one's number.

        A step whose next observation is lost is left out: its episode ends one earlier.
        """
        self.scaling.statistics.add(steps.obs, steps.next_obs, steps.reward.tolist(), step)
        self.first_steps.add(steps)
        if np.count_nonzero(steps.is_lost):
            self.end(steps.envs[steps.is_lost])
            steps = steps.only(np.flatnonzero(~steps.is_lost))
        if not len(steps.envs):
            return
        if self.returns:  # until a review, a reward beyond the alarm may be a glitch
            most = self.scaling.reward_alarm or 1e9
            rewards = steps.reward.clip(-most, most)
            returns = self.windows.discounted(steps.envs, rewards, steps.ended)
            self.returns.add(returns, rewards.tolist())
        self._add(steps, self.history, self.windows, self.hindsight)

    def _add(
        self, steps: Steps, history: History, windows: Windows, hindsight: Hindsight | None
    ) -> None:
        ended, fields = steps.ended, self.fields(steps, history)
        windows.push(steps.envs, fields, steps.reward, steps.terminated, ended)
        if history.is_needed and np.count_nonzero(ended):
            history.end(steps.envs[ended])
        if hindsight:
            hindsight.add(steps, fields)
            self._relabel(hindsight, steps.envs[ended])

    def _relabel(self, hindsight: Hindsight, envs: Indices) -> None:
        """The networks learn from the new goals and rewards, so the scaling must know of them."""
        for env in envs.tolist():
            if found := hindsight.finish(env, self.goals, self.buffer.added):
                self.buffer.add([found.rows])
                self._note(found.obs, found.next_obs, found.rewards)
                if self.returns:
                    discounts = self._config.gamma * ~found.terminated
                    self.returns.add_in_a_row(found.rewards.tolist(), discounts.tolist())

    def end(self, envs: Indices) -> None:
        """Without a termination, so the last steps bootstrap."""
        self.history.end(envs)
        self.windows.end(envs)
        self.first_steps.end(envs)
        if self.hindsight:
            self._relabel(self.hindsight, envs)

    def note_logged(self, log: Steps) -> None:
        self._note(log.obs, log.next_obs, log.reward)

    def _note(self, obs: Rows, next_obs: Rows, rewards: Doubles) -> None:
        """Transitions that are no step of this run."""
        scaling, largest = self.scaling, max(magnitude(obs), magnitude(next_obs))
        if largest > scaling.observation_alarm or magnitude(rewards) > scaling.reward_alarm:
            scaling.review_soon()
        for start in range(0, len(obs), _EPISODES_AT_ONCE):
            part = slice(start, start + _EPISODES_AT_ONCE)
            scaling.statistics.add(obs[part], next_obs[part], rewards[part].tolist(), 0)

    def add_logged(self, log: Steps) -> None:
        """Its episodes are taken side by side, as envs are. One ends where the rows do not join."""
        is_last = log.ended | ~joins(log)
        if self._config.offline:
            self.first_steps.add_logged(log._replace(ended=is_last))
        is_last |= self._config.n_step == 1 and not (self.history.is_needed or self.hindsight)
        self.note_logged(log)
        if self.returns:  # also across rows that do not join: a shuffled log has no smaller values
            discounts = self._config.gamma * ~log.ended
            self.returns.add_in_a_row(log.reward.tolist(), discounts.tolist())
        log, ends = log._replace(truncated=is_last, ended=is_last), np.flatnonzero(is_last) + 1
        starts, before = np.append(0, ends[:-1]), self.buffer.added
        for first in range(0, len(ends), _EPISODES_AT_ONCE):
            rows, stops = starts[first:][:_EPISODES_AT_ONCE], ends[first:][:_EPISODES_AT_ONCE]
            envs, episodes = np.arange(len(rows)), self._episodes(len(rows))
            while len(envs):
                self._add(log.only(rows)._replace(envs=envs), *episodes)
                goes_on = rows + 1 < stops
                envs, rows, stops = envs[goes_on], rows[goes_on] + 1, stops[goes_on]
        self.buffer.mark_logged(before)

    def capture(self) -> tuple[dict[str, Any], Arrays]:
        arrays = self.scaling.arrays() | self.first_steps.arrays() | _pieces(self.buffer.on_host())
        arrays |= within("windows", self.windows.capture())
        arrays |= within("observed", self.history.capture())
        returns = {"returns": astuple(self.returns)} if self.returns else {}
        state = {"added": self.buffer.added, "logs": list(self.buffer.logs), **returns}
        if self.hindsight:
            state["infos"], episodes = self.hindsight.capture()
            arrays |= within("hindsight", episodes)
        return state, arrays

    def restore(self, state: dict[str, Any], checkpoint: Checkpoint) -> None:
        self.scaling.restore(arrays := checkpoint.groups("statistics", "scaling"))
        self.first_steps.restore(arrays)
        self.buffer.restore(state["added"], lambda rows: checkpoint.fill(_pieces(rows)))
        self.buffer.logs = state.get("logs", [])
        self.returns = self.returns and ReturnStatistics(*state["returns"])
        self.windows.restore(checkpoint.group("windows"))
        self.history.restore(checkpoint.group("observed"))
        if self.hindsight:
            self.hindsight.restore(state["infos"], checkpoint.group("hindsight"))
