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
  std::vector<std::string> layers() const override { return plan::describe(plan_); }

  /// It no longer holds its weights and constants.
  const plan::Plan& plan() const { return plan_; }
  const char* instruction_set() const { return kernels_.name; }

  /// The floats that an executor needs for each row.
  std::size_t floats_per_row() const;

 private:
  friend class Executor;

  plan::Plan plan_;
  const kernels::Kernels& kernels_;
  /// Weights and constants.
  AlignedBlock memory_{0};
  /// One per step; empty where the step is not dense.
  std::vector<kernels::DenseLayer> layers_;
  /// One per buffer; null where each executor needs its own.
  std::vector<float*> constants_;
};

}  // namespace td3::detail
