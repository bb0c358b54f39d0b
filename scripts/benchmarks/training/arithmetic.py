"""How much of the processor's peak an update reaches."""

import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from td3_train import Agent
from td3_train._agent.agent import state_of

# Independent multiply-adds in the widest registers, and nothing else.
_PEAK = """
#include <chrono>
#include <cstdio>
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float Floats __attribute__((vector_size(BYTES)));
int main(int count, char**) {
  const int sums = 12, rounds = 100000000;
  Floats sum[sums], factor = Floats{} + 0.5f * count, term = Floats{} + float(count);
  for (int i = 0; i < sums; ++i) sum[i] = term * float(i);
  const auto start = std::chrono::steady_clock::now();
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < sums; ++i) sum[i] = sum[i] * factor + term;
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  for (int i = 1; i < sums; ++i) sum[0] += sum[i];
  std::printf("%g %g", 2.0 * sums * (BYTES / 4) * rounds / taken.count(), sum[0][0]);
}
"""


def peak_flops(processes: int) -> float:
    """With that many running at once: the best of three."""
    with tempfile.TemporaryDirectory() as folder:
        program = str(Path(folder, "peak"))
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-o", program]
        subprocess.run(["c++", "-x", "c++", "-", *flags], input=_PEAK.encode(), check=True)

        def once() -> float:
            running = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(processes)]
            return sum(float(each.communicate()[0].split()[0]) for each in running)

        return max(once() for _ in range(3))


def dense_flops(features: int, actions: int, hidden: tuple[int, ...], rows: int) -> float:
    """The products of the `td3` preset's mean update, as if none met a zero."""
    actor = [n * m for n, m in pairwise([features, *hidden, actions])]
    critic = [n * m for n, m in pairwise([features + actions, *hidden, 1])]

    def learning(layers: list[int]) -> int:
        return 2 * sum(layers) + sum(layers[1:])

    critics_turn = sum(actor) + 2 * sum(critic) + 2 * learning(critic)
    actors_turn = learning(actor) + sum(critic) + sum(critic[1:]) + actions * hidden[0]
    return 2 * rows * (critics_turn + actors_turn / 2)


def update_flops(agent: Agent, updates: int) -> float:
    """For each second, with the sampling."""
    interface, config = state_of(agent).interface, agent.config
    sizes = interface.observations.size, interface.actions.size
    start = time.perf_counter()
    for _ in range(updates):
        agent.update()
    seconds = (time.perf_counter() - start) / updates
    return dense_flops(*sizes, config.critic_hidden, config.batch_size) / seconds
