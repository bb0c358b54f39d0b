#include "runtime/batch.hpp"

#include <algorithm>
#include <atomic>
#include <limits>

#include "floats.hpp"
#include "runtime/float_mode.hpp"
#include "runtime/thread_pool.hpp"

namespace td3::detail {
namespace {

// A block's buffers stay in the second cache, beside the weights.
constexpr std::size_t block_floats = 1 << 16, block_rows = 24;
// Products that are worth handing to a thread, and worth starting one for.
constexpr std::size_t work_per_thread = 400'000, long_work = 8'000'000;

}  // namespace

Batcher::Batcher(const Policy& policy, std::size_t threads)
    : policy_(policy),
      validator_(policy.contract()),
      native_(dynamic_cast<const NativeBackend*>(&backend_of(policy))),
      threads_(threads) {
  if (!native_) return;
  work_per_row_ = plan::work_per_row(native_->plan());
  block_ = std::clamp<std::size_t>(block_floats / native_->floats_per_row(), 1, block_rows);
}

Batch Batcher::part(const Batch& batch, std::size_t first, std::size_t rows) const noexcept {
  return {batch.observations + first * policy_.observation_size(),
          batch.states + first * policy_.state_size(),
          batch.actions + first * policy_.action_size(),
          batch.next_states + first * policy_.state_size(), std::min(rows, batch.rows - first)};
}

void Batcher::validate(const Batch& batch) const noexcept {
  for (std::size_t i = 0; i < batch.rows; ++i) {
    const Batch row = part(batch, i, 1);
    Status status = validator_.inputs(row.observations, row.states);
    if (status.ok()) validator_.outputs(row.actions, row.next_states, status);
    if (status.warnings & action_clipped) validator_.clip(row.actions);
    if (status.ok()) continue;
    std::fill_n(row.actions, policy_.action_size(), std::numeric_limits<float>::quiet_NaN());
    copy_floats(row.next_states, row.states, policy_.state_size());
  }
}

void Batcher::run(const Batch& batch) {
  if (native_) return run_native(batch);
  if (backend_of(policy_).run_batch(batch)) return validate(batch);
  const std::unique_ptr<Engine> engine = backend_of(policy_).make_engine();
  for (std::size_t i = 0; i < batch.rows; ++i) {
    const Batch row = part(batch, i, 1);
    if (validator_.inputs(row.observations, row.states).ok() &&
        !engine->run(row.observations, row.states, row.actions, row.next_states).ok()) {
      throw Error(engine->failure());
    }
  }
  validate(batch);
}

void Batcher::run_native(const Batch& batch) {
  const std::size_t work = batch.rows * work_per_row_;
  const std::size_t useful = std::min(work / work_per_thread, batch.rows / 4);
  const std::size_t threads =
      useful <= 1 ? 1 : std::min(useful, threads_ ? threads_ : processors());
  const std::size_t block_size =
      std::clamp<std::size_t>((batch.rows + threads - 1) / threads, 1, block_);

  std::vector<Executor> executors;
  // Never waits: in a forked process, the lock's holder may be gone.
  if (const std::unique_lock lock{mutex_, std::try_to_lock}) executors.swap(idle_);
  executors.reserve(threads);
  while (executors.size() < threads) executors.emplace_back(*native_, block_);

  std::atomic<std::size_t> next{0};
  share_work(threads - 1, work >= long_work, [&](std::size_t thread) noexcept {
    const FloatMode mode;
    for (std::size_t first; (first = next.fetch_add(block_size)) < batch.rows;) {
      const Batch block = part(batch, first, block_size);
      executors[thread].run_rows(block.observations, block.states, block.actions, block.next_states,
                                 block.rows);
      validate(block);
    }
  });

  if (const std::unique_lock lock{mutex_, std::try_to_lock}) executors.swap(idle_);
}

}  // namespace td3::detail
