"""An exported header, compiled and loaded."""

import ctypes

import numpy as np
from programs import output_of

from td3_train import export

STRICT = [
    "-Wall",
    "-Wextra",
    "-Wconversion",
    "-Wdouble-promotion",
    "-Wshadow",
    "-Werror",
    "-pedantic",
]
WRAPPER = """#include "policy.h"
static policy_runner runner;
int self_test(void) { return policy_self_test(); }
void reset(void) { policy_reset(&runner); }
int step(const float *observation, float *action) {
  return policy_step(&runner, observation, action);
}
int step_sized(const float *observation, int observations, float *action, int actions) {
  return policy_step_sized(&runner, observation, (size_t)observations, action, (size_t)actions);
}
void scramble(void) {
  for (size_t i = 0; i < sizeof runner; ++i) ((unsigned char *)&runner)[i] = 0xAB;
}
void trip(void) { policy_trip(&runner); }
#if HAS_EXTRAS
const float *extras(void) { return policy_live_extras(&runner); }
#endif
long runner_size(void) { return sizeof runner; }
"""


class Compiled:
    def __init__(self, policy, folder, *flags, edit=str, compiler="cc"):
        self.size = policy.contract.action_size
        header = export(policy.path, folder / "policy.h", int8_tolerance=policy.int8_tolerance)
        header.write_text(edit(header.read_text()))
        (folder / "wrapper.c").write_text(
            WRAPPER.replace("HAS_EXTRAS", str(len(policy.contract.extras)))
        )
        output_of(compiler, "-std=c99", *STRICT, *flags, "-c", "-fPIC", "wrapper.c", cwd=folder)
        output_of("cc", "-shared", "wrapper.o", "-lm", "-o", "policy.so", cwd=folder)
        self.library = ctypes.CDLL(str(folder / "policy.so"))

    def step(self, observation):
        observation, action = np.float32(observation), np.empty(self.size, np.float32)
        self.fault = self.library.step(observation.ctypes, action.ctypes)
        return action

    def extras(self, count):
        self.library.extras.restype = ctypes.POINTER(ctypes.c_float)
        return np.ctypeslib.as_array(self.library.extras(), (count, self.size))
