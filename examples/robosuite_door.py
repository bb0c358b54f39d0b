"""robosuite's Door as a gymnasium env.

pip install . robosuite==1.5.2 mujoco==3.3.7
td3 train examples/robosuite_door.py:door --preset compact --out runs/door
"""

from typing import Any

import gymnasium
import numpy as np
import robosuite

KEYS = ("robot0_proprio-state", "object-state")


def describe_actions(robot: Any) -> tuple[list[str] | None, list[str] | None]:
    """The actions' names and kinds. The Panda has six deltas of its hand's pose, and a gripper."""
    whole, names, kinds = robot.composite_controller, [], []
    if whole.name not in ("BASIC", "HYBRID_MOBILE_BASE"):  # a whole-body solver has its own actions
        return None, None
    for part, controller in whole.part_controllers.items():
        size = controller.control_dim
        if part in whole.grippers:  # one action may move several fingers
            size, kind = whole.grippers[part].dof, "gripper"
        elif getattr(controller, "input_type", None) == "delta":
            kind = "delta"
        else:
            kind = "joint_velocity" if controller.name == "JOINT_VELOCITY" else "unknown"
        names += [part] if size == 1 else [f"{part}.{i}" for i in range(size)]
        kinds += [kind] * size
    if whole.name == "HYBRID_MOBILE_BASE":
        names, kinds = [*names, "base_mode"], [*kinds, "unknown"]
    return names, kinds


class Door(gymnasium.Env[dict[str, Any], Any]):
    """robosuite's own GymWrapper reports the time limit as a termination, which TD3 would learn."""

    def __init__(self, robot: str, horizon: int) -> None:
        self._task = robosuite.make(
            "Door",
            robots=robot,
            horizon=horizon,
            reward_shaping=True,
            use_camera_obs=False,
            has_offscreen_renderer=False,
            hard_reset=False,
        )
        first = self._task.reset()
        self.observation_space = gymnasium.spaces.Dict(
            {
                key: gymnasium.spaces.Box(-np.inf, np.inf, first[key].shape, np.float64)
                for key in KEYS
            }
        )
        self.action_space = gymnasium.spaces.Box(*self._task.action_spec, dtype=np.float64)
        self.dt = self._task.control_timestep
        # On a fault the guard then stops the arm where it is, and leaves the gripper as it was.
        self.action_names, self.action_kinds = describe_actions(self._task.robots[0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            np.random.seed(seed)  # robosuite 1.5.1 and before
            if hasattr(self._task, "rng"):
                self._task.rng.bit_generator.state = self.np_random.bit_generator.state
        observation = self._task.reset()
        return {key: observation[key] for key in KEYS}, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, out_of_time, info = self._task.step(action)
        return {key: observation[key] for key in KEYS}, reward, False, out_of_time, info

    def close(self) -> None:
        self._task.close()


def door(robot: str = "Panda", horizon: int = 300) -> Door:
    return Door(robot, horizon)
