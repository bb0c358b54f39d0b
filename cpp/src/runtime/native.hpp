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
  const char* name() const noexcept override { return "native"; }
  bool is_real_time() const noexcept override { return true; }

  /// It no longer holds its weights and constants.
  const plan::Plan& plan() const { return plan_; }
  const char* instruction_set() const { return kernels_.name; }

 private:
  class Executor;

  struct PackedLayer {
    kernels::DenseKernel kernel = nullptr;
    kernels::DenseLayer layer = {};
  };

  plan::Plan plan_;
  const kernels::Kernels& kernels_;
  /// Weights and constants.
  AlignedBlock memory_{0};
  /// One per step; empty where the step is not dense.
  std::vector<PackedLayer> packed_;
  /// One per buffer; null where each engine needs its own.
  std::vector<float*> constants_;
};

}  // namespace td3::detail
