// The native back end: a plan with its weights packed for one instruction set.
#pragma once

#include "plan/plan.hpp"
#include "runtime/aligned.hpp"
#include "runtime/backend.hpp"

namespace td3::detail {

class NativeBackend final : public Backend {
 public:
  NativeBackend(plan::Plan plan, const kernels::Kernels& kernels);

  std::unique_ptr<Engine> make_engine() const override;

  /// Its dense steps no longer hold their weights.
  const plan::Plan& plan() const { return plan_; }
  const char* instruction_set() const { return kernels_.name; }

 private:
  class Executor;

  struct PackedLayer {
    kernels::DenseKernel kernel = nullptr;
    kernels::DenseLayer layer = {};
  };

  PackedLayer pack(const plan::Dense& dense, bool input_has_zeros);

  plan::Plan plan_;
  const kernels::Kernels& kernels_;
  AlignedBlock weights_;
  /// One per step; empty where the step is not dense.
  std::vector<PackedLayer> packed_;
};

}  // namespace td3::detail
