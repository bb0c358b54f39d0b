"""The node's behaviour that needs no ROS."""

import numpy as np
import pytest
from bags import twist

from td3_serve import Policy
from td3_serve._ros.controller import StateMachine
from td3_serve._ros.fields import Field
from td3_serve._ros.layout import PolicyLayout
from td3_serve._ros.sensors import Sensors


def commanded(file, velocity, max_command=None):
    """Enabled at the time 10, just after one command."""
    policy = Policy(file)
    sensors = Sensors(layout := PolicyLayout.of(policy.contract))
    sensors.bind(layout.terms[0], Field("/cmd_vel"), "geometry_msgs/msg/Twist")
    sensors.receive("/cmd_vel", 10, twist([*velocity[:2], 0], [0, 0, velocity[2]]))
    controller = StateMachine(policy, sensors, max_command, max_age=0.06)
    assert controller.enable(10) == ""
    return controller


def test_a_command_that_has_expired_stays_so_when_the_clock_jumps_back(mirror):
    controller = commanded(mirror("cmd_vel"), [1, 0, 0])
    assert [controller.step(time)[0] for time in (10.4, 10.6, 9, 10.1)] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("term", "max_command", "expected"),
    [
        ({}, None, [2, -2, 0.5]),
        ({}, [3, 1, 0], [3, -1, 0]),
        ({"range": [0.25, 4]}, None, [4, 0, 0.5]),
        ({"range": [-1, 1]}, 9, [1, -1, 0.5]),
    ],
)
def test_a_velocity_command_is_clipped(mirror, term, max_command, expected):
    file = mirror({"name": "cmd_vel", "size": 3} | term)
    controller = commanded(file, [50, -50, 0.5], max_command)
    np.testing.assert_array_equal(controller.step(10), expected)
    assert "the velocity command is clipped" in controller.warnings()
