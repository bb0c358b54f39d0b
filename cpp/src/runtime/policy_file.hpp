#pragma once

#include <functional>
#include <optional>

#include "onnx/signature.hpp"
#include "plan/plan.hpp"
#include "runtime/backend.hpp"

namespace td3::detail {

/// An ONNX file, parsed and with its checksum verified, before a back end is chosen for it.
class PolicyFile {
 public:
  explicit PolicyFile(std::string_view bytes);

  const onnx::Signature& signature() const { return signature_; }

  /// Only a back end can tell the size of the action: graphs often leave it open.
  Contract contract(std::size_t action_size) const;

  /// What a back end is made from. The weights are rounded as the options ask, and tried on the
  /// CPU.
  struct Planned {
    plan::Plan plan;
    Contract contract;
    const kernels::Kernels& kernels;
    std::optional<Rounding> rounding;
  };

  /// These throw td3::Unsupported if another back end has to take the file.
  plan::Plan make_plan() const;
  Planned plan_for(const PolicyOptions& options) const;
  Policy load_native(const PolicyOptions& options) const;

 private:
  onnx::Model model_;
  std::optional<Contract> sealed_;
  onnx::Signature signature_;
};

/// Gives a file's bytes to `load`, and puts its path before any error.
Policy load_from(const std::filesystem::path& path,
                 const std::function<Policy(std::string_view)>& load);

}  // namespace td3::detail
