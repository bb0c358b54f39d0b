"""A stirred tank with an electric heater, in SI units, and the PI controller to beat.

td3 train examples/heated_tank.py:make_env --out runs/tank
td3 eval runs/tank --against examples/heated_tank.py:pi --plot tank.png
"""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

DT = 10.0  # s
MAX_POWER = 20e3  # W


class HeatedTank(gymnasium.Env[Any, Any]):
    """Cold water flows through 3 litres. Its supply changes now and then, and it never stops."""

    dt = DT
    observation_names = ("setpoint", "water", "element", "inlet", "pressure", "flow")
    action_names = ("power",)  # zero, which is off, is safe

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (6,), np.float64)
        self.action_space = gymnasium.spaces.Box(0, MAX_POWER, (1,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.setpoint = self.np_random.uniform(340, 355)  # K
        self.water = self.np_random.uniform(335, 360)  # K
        self.element = self.water + 30  # K
        self.flow = 4e-5  # m³/s
        self._change_supply()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        for _ in range(int(DT)):  # Euler steps of 1 s
            heat = 250 * (self.element - self.water)  # W
            loss = 4.18e6 * self.flow * (self.water - self.inlet) + 10 * (self.water - 293)  # W
            self.element += (float(action[0]) - heat) / 25e3  # J/K
            self.water += (heat - loss) / (4.18e6 * 3e-3)
            self.flow += (4e-5 * math.sqrt(self.pressure / 1e5) - self.flow) / 20
        if self.np_random.random() < 0.05:
            self._change_supply()
        error = self.water - self.setpoint
        return self._observe(), -100 * error**2, False, False, {"abs_error": abs(error)}

    def _change_supply(self) -> None:
        self.inlet = self.np_random.uniform(285, 305)  # K
        self.pressure = self.np_random.uniform(0.5e5, 1.5e5)  # Pa

    def _observe(self) -> Any:
        return np.array([getattr(self, name) for name in self.observation_names])


def make_env() -> HeatedTank:
    return HeatedTank()


# Tuned for this reward by a grid search and Nelder-Mead, on 500 steps of seeds 1000 to 1099.
def pi(kp: float = 6200, ki: float = 0.56) -> Callable[[Any], float]:
    """A new PI controller, with gains in W/K and W/(K s)."""
    integral = 9e3  # W, the usual load

    def control(observation: Any) -> float:
        nonlocal integral
        error = observation[0] - observation[1]
        wanted = kp * error + integral
        power = float(np.clip(wanted, 0, MAX_POWER))
        if power == wanted:  # anti-windup
            integral += ki * error * DT
        return power

    return control
