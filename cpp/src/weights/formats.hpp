// The formats in which a dense layer's weights can be stored, as one table.
#pragma once

#include "plan/plan.hpp"

namespace td3::detail::weights {

using kernels::Format;

struct FormatInfo {
  const char* name;
  /// Whether a layer gains enough from the format to be given it.
  bool (*suits)(const plan::Dense& layer);
  /// Replaces float32 weights with the nearest that the format holds. Throws td3::Error.
  void (*round)(plan::Dense& layer);
  /// Chooses the kernels. Where they gain nothing from the format, the layer that it returns stores
  /// the rounded weights as float32.
  kernels::DenseLayer (*lay_out)(const kernels::Kernels& set, const kernels::DenseShape& shape);
  /// The floats' worth of memory that the packed weights take.
  std::size_t (*packed_size)(const kernels::DenseLayer& layer);
  /// Puts rounded weights in the order in which the kernels read them. `to` is zeroed and aligned.
  void (*pack)(const plan::Dense& dense, const kernels::DenseLayer& layer, float* to);
};

extern const FormatInfo float32, float16, int8;

inline const FormatInfo& info(Format format) {
  static constexpr const FormatInfo* table[] = {&float32, &float16, &int8};
  return *table[static_cast<std::size_t>(format)];
}

}  // namespace td3::detail::weights
