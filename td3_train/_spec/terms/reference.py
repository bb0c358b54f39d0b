"""The loop that deploy code has, in float64. It shares no index arithmetic with the graph."""

from collections.abc import Mapping

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._spec.network import Controller, Network
from td3_train._spec.terms.resolved import Layout, ResolvedTerm


def _gravity(quaternion: Doubles, order: str) -> Doubles:
    """Straight down, turned back by the orientation."""
    w, *axis = quaternion[[order.index(part) for part in "wxyz"]] / np.linalg.norm(quaternion)
    down = np.array([0.0, 0, -1])
    return np.asarray(down + 2 * np.cross(axis, np.cross(axis, down) - w * down))


class Episode:
    def __init__(self, network: Network, layout: Layout) -> None:
        self._layout, self._policy, self._steps = layout, network.reference(), 0
        self._others: dict[str, Controller] = {n: o.reference() for n, o in layout.networks.items()}
        self._action = np.zeros(network.action_size)
        self._outputs = {term.name: term.value for term in layout.of_source("output")}
        self._values: dict[str, list[Doubles]] = {name: [] for name in layout.terms}
        self._fills = {name: term.fill for name, term in layout.terms.items()}

    def _clock(self, term: ResolvedTerm, given: Mapping[str, Doubles]) -> Doubles:
        stated, layout = term.stated, self._layout
        assert layout.period
        assert stated.period
        angle = 2 * np.pi * (stated.start + self._steps * layout.period) / stated.period
        if stated.min_command:
            command = layout.command
            asked = np.clip(given[command.name] - command.offset, *command.clip)
            if np.linalg.norm(asked) < stated.min_command:
                if not self._steps and stated.fill is not None:
                    self._fills[term.name] = term.processed(np.zeros(2))
                return np.zeros(2)
        return np.array([np.sin(angle), np.cos(angle)])

    def _raw(self, term: ResolvedTerm, given: Mapping[str, Doubles]) -> Doubles | None:
        match term.source:
            case "previous_action":
                return self._action
            case "gait_phase":
                return self._clock(term, given)
            case "constant":
                return term.value
            case "step":
                return np.array([float(self._steps)])
            case "output":
                return self._outputs[term.name]
            case "network":
                lengths = dict.fromkeys(term.stated.inputs or (), term.stated.input_history)
                return self._others[term.name](self._stacked(lengths))
        return given[term.stated.source_name or term.name]

    def _at(self, name: str, age: int) -> Doubles:
        values, fill = self._values[name], self._fills[name]
        return values[-1 - age] if age < len(values) else values[0] if fill is None else fill

    def _stacked(self, lengths: Mapping[str, int | None]) -> Doubles:
        layout = self._layout
        ages = {name: layout.ages(length) for name, length in lengths.items()}
        if layout.history.layout == "by_term":
            return np.concatenate([self._at(name, age) for name in ages for age in ages[name]])
        frames = max(ages.values(), key=len)
        return np.concatenate([self._at(n, age) for age in frames for n in ages if age in ages[n]])

    def __call__(self, obs: Doubles) -> Doubles:
        layout, given = self._layout, {}
        for term in layout.of_source(None):
            raw, obs = np.split(obs, [len(term.names)])
            order = term.stated.quaternion
            given[term.name] = _gravity(raw, order) if order else raw
        for term in sorted(layout.terms.values(), key=lambda term: term.source == "network"):
            self._values[term.name].append(term.processed(np.asarray(self._raw(term, given))))
        inputs = np.concatenate(
            [
                self._stacked({name: layout.terms[name].stated.history for name in names})
                for names in layout.inputs
            ]
        )
        self._outputs = {name: self._others[name](inputs) for name in self._outputs}
        self._action = self._policy(inputs)
        self._steps += 1
        return self._action
