"""cpp/examples/pendulum.cpp in Python.

python examples/pendulum_controller.py POLICY.onnx
"""

import math
import sys

from td3_serve import Runner
from td3_serve.realtime import FixedRate

PERIOD = 0.001

runner = Runner(sys.argv[1], fallback="hold", control_period=PERIOD, max_change=0.5)
angle, speed = 3.0, 0.0
rate = FixedRate(PERIOD)
for _ in range(6000):
    rate.wait(runner)
    torque = runner.step([math.cos(angle), math.sin(angle), speed])
    if runner.status.latched:
        sys.exit(runner.status.fault.name)
    speed += (15 * math.sin(angle) + 3 * float(torque[0])) * PERIOD
    angle += speed * PERIOD

error = math.acos(math.cos(angle))
print(f"{error:.3f} rad from upright; p99 of lateness {rate.jitter.p99 * 1e6:.0f} us")
