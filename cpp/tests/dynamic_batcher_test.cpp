// Also built with ThreadSanitizer.
#include "runtime/dynamic_batcher.hpp"

#include <doctest/doctest.h>

#include <atomic>
#include <chrono>
#include <thread>

using namespace td3::detail;

TEST_CASE("joined steps each get their own row back, also beyond the capacity") {
  td3::Contract contract;
  contract.observation_size = 2;
  contract.state_size = contract.action_size = 1;
  std::size_t rows = 0, largest = 0;
  DynamicBatcher batcher(contract, 3, [&](const Batch& batch) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    rows += batch.rows;
    largest = std::max(largest, batch.rows);
    for (std::size_t i = 0; i < batch.rows; ++i) {
      batch.actions[i] = batch.observations[2 * i] + batch.observations[2 * i + 1];
      batch.next_states[i] = -batch.states[i];
    }
  });

  std::atomic<int> wrong{0};
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      const std::unique_ptr<Engine> engine = batcher.make_engine();
      for (int step = 0; step < 100; ++step) {
        const float observation[] = {float(1000 * thread), float(step)}, state = float(thread);
        float action = 0, next_state = 0;
        wrong += !engine->run(observation, &state, &action, &next_state).ok() ||
                 action != observation[0] + observation[1] || next_state != -state;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
  CHECK(rows == 800);
  CHECK(largest == 3);
}
