"""A step on denormal observations, against one on ordinary ones: scripts/bench denormals POLICY"""

import argparse
import time

import numpy as np

from td3_serve import Policy, Runner, instruction_sets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy")
    path = parser.parse_args().policy
    for name in instruction_sets():
        runner = Runner(Policy(path, instruction_set=name))
        contract, now = runner.contract, time.perf_counter_ns
        out = np.empty(contract.action_size, np.float32)
        # So near to zero that the same units are active.
        rows = [np.full(contract.observation_size, value, np.float32) for value in (1e-6, 1e-41)]
        times: list[list[int]] = [[], []]
        for _ in range(100):
            for row, taken in zip(rows, times, strict=True):
                for _ in range(200):
                    start = now()
                    runner.step(row, out)
                    taken.append(now() - start)
        ordinary, denormal = np.median(times, axis=1) / 1000
        print(f"{name}: {denormal:.2f} us against {ordinary:.2f} us: {denormal / ordinary:.2f}")


if __name__ == "__main__":
    main()
