// Arithmetic of several steps, for lowerings to build on.
#pragma once

#include "plan/builder.hpp"

namespace td3::detail::plan {

/// NumPy's matmul, of floats.
Value matmul(Builder& builder, Value a, Value b);

/// Over the axes that `mask` marks, which stay with the size 1. It gives floats for any type.
Value reduce(Builder& builder, Reduction kind, const Value& value, const std::vector<bool>& mask);

/// Marks the axes from `first` on.
std::vector<bool> axes_from(std::size_t first, std::size_t rank);

/// Floats as a value of `type`. An integer loses its fraction, and is NaN if it may be inexact.
Value as_type(Builder& builder, const Value& floats, Type type);

}  // namespace td3::detail::plan
