#pragma once

#include <optional>

#include "onnx/signature.hpp"
#include "plan/plan.hpp"
#include "td3/policy.hpp"

namespace td3::detail {

/// An ONNX file, parsed and with its checksum verified, before a back end is chosen for it.
class PolicyFile {
 public:
  explicit PolicyFile(std::string_view bytes);

  const onnx::Signature& signature() const { return signature_; }

  /// Only a back end can tell the size of the action: graphs often leave it open.
  Contract contract(std::size_t action_size) const;

  /// These throw td3::Unsupported if another back end has to take the file.
  plan::Plan make_plan() const;
  Policy load_native(const PolicyOptions& options) const;

 private:
  onnx::Model model_;
  std::optional<Contract> sealed_;
  onnx::Signature signature_;
};

}  // namespace td3::detail
