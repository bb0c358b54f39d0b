#include "cuda/backend.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "td3/error.hpp"
#include "text.hpp"

namespace td3::detail::cuda {
namespace {

// With more products in a row, one block takes longer than a graph that spreads them out.
constexpr std::size_t most_fused_products = 4'000'000;
constexpr std::size_t most_step_rows = 256, most_batch_rows = 16'384;
constexpr std::size_t most_pinned_floats = std::size_t{2} << 20;
constexpr std::size_t most_rows_in_a_launch = std::size_t{1} << 30;
// Polling sees a step's end some microseconds before the driver does. After this, it is left to the
// driver, which also reports a failure.
constexpr std::chrono::microseconds longest_poll{500};

Arguments with_batch(Arguments given, const Batch& batch) {
  given.observations = batch.observations;
  given.states = batch.states;
  given.actions = batch.actions;
  given.next_states = batch.next_states;
  given.rows = static_cast<Count>(batch.rows);
  return given;
}

bool poll(const volatile Count* done, std::size_t count) {
  const auto end = std::chrono::steady_clock::now() + longest_poll;
  for (std::size_t i = 0; i < count; ++i) {
    while (!done[i]) {
      if (std::chrono::steady_clock::now() > end) return false;
    }
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  return true;
}

}  // namespace

std::size_t CudaBackend::Layout::rows_in(std::size_t room, std::size_t most) const {
  return std::clamp<std::size_t>(room / floats(1), 1, most);
}

Batch CudaBackend::Layout::at(void* memory, std::size_t rows) const {
  float* const start = static_cast<float*>(memory);
  float* const actions = start + rows * (observation + state);
  return {start, start + rows * observation, actions, actions + rows * action, rows};
}

CudaBackend::CudaBackend(const Device& device, const plan::Plan& plan, const Contract& contract)
    : device_(device),
      layout_{contract.observation_size, contract.state_size, contract.action_size},
      layers_(plan::describe(plan)),
      step_rows_(layout_.rows_in(most_pinned_floats, most_step_rows)),
      batcher_(contract, step_rows_, [this](const Batch& batch) { run_steps(batch); }),
      batch_rows_(layout_.rows_in(most_pinned_floats, most_batch_rows)) {
  const Program program = compile(plan, contract);
  const Current current(device);
  release_unused(device);
  step_stream_ = make_stream(device, true);
  batch_stream_ = make_stream(device, false);
  step_memory_.emplace(device, layout_.floats(step_rows_) * sizeof(float));
  step_done_.emplace(device, step_rows_ * sizeof(Count));
  batch_memory_.emplace(device, layout_.floats(batch_rows_) * sizeof(float));
  batch_on_device_ = allocate(device, layout_.floats(batch_rows_) * sizeof(float));

  const CUstream stream = batch_stream_.get();
  constants_ =
      upload(device, program.constants.data(), program.constants.size() * sizeof(float), stream);
  sources_ = upload(device, program.sources.data(), program.sources.size() * sizeof(Place), stream);
  Arguments common = program.arguments;
  common.constants = static_cast<const float*>(constants_.get());
  common.sources = static_cast<const Place*>(sources_.get());
  const auto add = [&](Count rows, Count blocks) {
    pipelines_.emplace_back(device, program, common, rows, blocks, stream);
  };
  const auto fuses = [&](Count rows) {
    return Pipeline::can_fuse(device, program, rows) && program.products <= most_fused_products;
  };
  add(1, fuses(1) ? 0 : device.processors);
  add(8, fuses(8) ? 0 : device.processors / 8 + 2);
  if (Pipeline::can_fuse(device, program, 32)) {
    add(32, 0);
  } else if (!fuses(8)) {
    add(8, 1);
  }
}

/// The later ones spread a batch less, and reuse the weights more.
const Pipeline& CudaBackend::pipeline_for(std::size_t rows) const {
  for (const Pipeline& pipeline : pipelines_) {
    if (rows <= pipeline.best_up_to()) return pipeline;
  }
  return pipelines_.back();
}

void CudaBackend::run_steps(const Batch& batch) const {
  const Batch host = layout_.at(step_memory_->host.get(), batch.rows);
  float* const inputs = static_cast<float*>(step_memory_->host.get());
  std::copy_n(batch.states, batch.rows * layout_.state,
              std::copy_n(batch.observations, batch.rows * layout_.observation, inputs));

  const Pipeline& pipeline = pipelines_.front();
  Arguments given =
      with_batch(pipeline.arguments(), layout_.at(step_memory_->on_device, batch.rows));
  given.done = static_cast<Count*>(step_done_->on_device);
  volatile Count* const done = static_cast<Count*>(step_done_->host.get());
  std::fill_n(done, batch.rows, 0);
  {
    const Current current(device_);
    pipeline.launch(given, step_stream_.get());
    if (!poll(done, batch.rows)) {
      check(driver().cuStreamSynchronize(step_stream_.get()), "finish a step");
    }
  }
  std::copy_n(host.actions, batch.rows * layout_.action, batch.actions);
  std::copy_n(host.next_states, batch.rows * layout_.state, batch.next_states);
}

bool CudaBackend::run_batch(const Batch& batch) const {
  run_batch(batch, pipeline_for(batch.rows));
  return true;
}

void CudaBackend::run_batch(const Batch& batch, const Pipeline& pipeline) const {
  const std::lock_guard lock(batch_mutex_);
  const Current current(device_);
  const CUstream stream = batch_stream_.get();
  float* const pinned = static_cast<float*>(batch_memory_->host.get());
  const auto [observation, state, action] = layout_;
  for (std::size_t first = 0; first < batch.rows; first += batch_rows_) {
    const std::size_t rows = std::min(batch_rows_, batch.rows - first);
    const Batch host = layout_.at(pinned, rows), there = layout_.at(batch_on_device_.get(), rows);
    std::copy_n(batch.states + first * state, rows * state,
                std::copy_n(batch.observations + first * observation, rows * observation, pinned));
    check(driver().cuMemcpyHtoDAsync(address(there.observations), pinned,
                                     rows * (observation + state) * sizeof(float), stream),
          "take a batch");
    pipeline.launch(with_batch(pipeline.arguments(), there), stream);
    check(driver().cuMemcpyDtoHAsync(host.actions, address(there.actions),
                                     rows * (action + state) * sizeof(float), stream),
          "return a batch");
    check(driver().cuStreamSynchronize(stream), "finish a batch");
    std::copy_n(host.actions, rows * action, batch.actions + first * action);
    std::copy_n(host.next_states, rows * state, batch.next_states + first * state);
  }
}

/// A kernel that touches a bad address ends all use of the GPU in the process.
void CudaBackend::expect_on_device(const void* array, const char* name) const {
  int index = -1;
  const CUresult result =
      driver().cuPointerGetAttribute(&index, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(array));
  if (result != CUDA_ERROR_INVALID_VALUE) check(result, "look at a batch");
  if (result || index != device_.index) {
    throw Error(join("the ", name, " are not in the memory of GPU ", device_.index));
  }
}

void CudaBackend::enqueue(const Batch& batch, CUstream stream) const {
  if (batch.rows == 0) return;
  if (batch.rows > most_rows_in_a_launch) throw Error("a batch has at most 2^30 rows");
  const Current current(device_);
  expect_on_device(batch.observations, "observations");
  expect_on_device(batch.actions, "actions");
  if (layout_.state && batch.states) expect_on_device(batch.states, "states");
  if (layout_.state) expect_on_device(batch.next_states, "next states");
  const Pipeline& pipeline = pipeline_for(batch.rows);
  CUstreamCaptureStatus capture;
  check(driver().cuStreamIsCapturing(stream, &capture), "use this stream");
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    if (!pipeline.is_fused()) {
      throw Error(
          "at this batch size the policy runs as a graph of its own, so it cannot be captured");
    }
    // The caller's graph holds the addresses of the weights, and nothing tells when it ends.
    std::call_once(captured_, [&] { kept_for_graphs_ = shared_from_this(); });
  }
  Arguments given = with_batch(pipeline.arguments(), batch);
  given.validates = true;
  pipeline.launch(given, stream);
}

}  // namespace td3::detail::cuda
