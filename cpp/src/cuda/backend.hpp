// The native back end on a GPU.
#pragma once

#include <deque>
#include <mutex>

#include "cuda/pipeline.hpp"
#include "runtime/dynamic_batcher.hpp"

namespace td3::detail::cuda {

class CudaBackend final : public Backend, public std::enable_shared_from_this<CudaBackend> {
 public:
  CudaBackend(const Device& device, const plan::Plan& plan, const Contract& contract);

  /// Steps that arrive together share a launch. Each has a block of its own, so its action does not
  /// depend on the others.
  std::unique_ptr<Engine> make_engine() const override { return batcher_.make_engine(); }
  const char* name() const noexcept override { return "native"; }
  std::vector<std::string> layers() const override { return layers_; }

  bool run_batch(const Batch& batch) const override;

  /// For rows on the host, without the checks.
  void run_batch(const Batch& batch, const Pipeline& pipeline) const;

  /// For rows on the device, with the checks. It does not wait.
  void enqueue(const Batch& batch, CUstream stream) const;

  /// For the smallest batches first.
  const std::deque<Pipeline>& pipelines() const { return pipelines_; }

 private:
  /// Room for a batch's four arrays, end to end.
  struct Layout {
    std::size_t observation, state, action;
    std::size_t floats(std::size_t rows) const { return rows * (observation + 2 * state + action); }
    std::size_t rows_in(std::size_t floats, std::size_t most) const;
    Batch at(void* memory, std::size_t rows) const;
  };

  const Pipeline& pipeline_for(std::size_t rows) const;
  void run_steps(const Batch& batch) const;
  void expect_on_device(const void* array, const char* name) const;

  const Device& device_;
  Layout layout_;
  std::vector<std::string> layers_;
  Owned<void*> constants_, sources_;
  std::deque<Pipeline> pipelines_;
  mutable std::once_flag captured_;
  mutable std::shared_ptr<const CudaBackend> kept_for_graphs_;

  /// For steps, which the kernel reads and writes in the host's memory. One thread at a time gets
  /// here through the batcher.
  std::size_t step_rows_;
  Owned<CUstream> step_stream_;
  std::optional<Pinned> step_memory_, step_done_;
  mutable DynamicBatcher batcher_;

  /// For batches on the host, which are copied, so that they do not hold up the steps.
  std::size_t batch_rows_;
  Owned<CUstream> batch_stream_;
  std::optional<Pinned> batch_memory_;
  Owned<void*> batch_on_device_;
  mutable std::mutex batch_mutex_;
};

}  // namespace td3::detail::cuda
