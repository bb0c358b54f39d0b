#pragma once

#include "runtime/native.hpp"

namespace td3::detail {

/// A plan's steps, bound to one thread's buffers.
class Executor final : public Engine {
 public:
  /// Takes the memory for up to `capacity` rows at a time.
  explicit Executor(const NativeBackend& backend, std::size_t capacity = 1);

  Status run(const float* observation, const float* state, float* action,
             float* next_state) noexcept override;

  /// Computes the early steps, and fetches the weights that a run on the guess might leave out. A
  /// run skips those steps for as long as their inputs have the same bits as they had here.
  void prepare(const float* observation, const float* state) noexcept override;

  /// Each row gets exactly what run() would give it.
  void run_rows(const float* observations, const float* states, float* actions, float* next_states,
                std::size_t rows) noexcept;

 private:
  struct Slot {
    float* data = nullptr;
    /// Of one row, and from one row to the next. The stride of a constant is zero.
    std::size_t size = 0, stride = 0;
  };

  /// An input of an early step that no early step computes, and what it held in prepare().
  struct Watched {
    const float* data;
    std::vector<float> prepared;
  };

  struct Bound;
  /// Runs a step on `rows` rows that lie end to end.
  using Perform = void (*)(const Bound&, const float* const* inputs, float* output,
                           std::size_t rows) noexcept;

  struct Bound {
    /// Set for a dense layer of one row, which a step then calls directly.
    kernels::DenseLayer::Row dense_row = nullptr;
    const kernels::DenseLayer* layer = nullptr;
    Slot output;
    bool is_early = false;
    std::vector<const float*> inputs;
    Perform perform = nullptr;
    /// One of the kinds in plan::Step.
    const void* work = nullptr;
    const kernels::Kernels* kernels = nullptr;
    std::vector<std::size_t> strides;
    bool takes_rows = false;
    /// Those that it is the first to read.
    std::vector<Watched> watched;

    void run() const noexcept;
    bool has_prepared_inputs() const noexcept;
  };

  template <class Work>
  void bind(const Work& work, const kernels::Kernels& kernels, const std::vector<Slot>& inputs,
            Slot output);

  template <class Work>
  static void perform(const Bound&, const float* const* inputs, float* output,
                      std::size_t rows) noexcept;

  AlignedBlock memory_{0};
  Slot observation_, state_in_, action_, state_out_;
  std::vector<Bound> steps_;
  /// One past the last early step.
  std::size_t early_end_ = 0;
  /// Whether the early steps' outputs are those of prepare().
  bool is_prepared_ = false;
  /// The inputs of the present row, for a step that takes one at a time.
  std::vector<const float*> row_inputs_;
};

}  // namespace td3::detail
