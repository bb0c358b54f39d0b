// How a graph's inputs and outputs map to observation, action and state.
#pragma once

#include <optional>

#include "onnx/model.hpp"

namespace td3::detail::onnx {

struct Signature {
  /// The inputs' shapes are fixed here, at a batch of one.
  Port observation, action;
  std::optional<Port> state_in, state_out;
  std::size_t observation_size = 0, state_size = 0;
  /// The graph's first dimension is a batch of any size.
  bool batched = false;
};

/// Throws td3::Error, showing the `td3 import` command, for a graph that is no policy as it is.
Signature read_signature(const Model& model);

}  // namespace td3::detail::onnx
