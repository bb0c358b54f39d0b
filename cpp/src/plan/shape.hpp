// Shapes and index arithmetic, at planning time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace td3::detail::plan {

using Shape = std::vector<std::int64_t>;
/// For each element of a result, where it lies in the flattened source.
using Indices = std::vector<std::uint32_t>;

/// Throws td3::Error for a negative dimension, or a rank or size past the limits.
std::size_t element_count(const Shape& shape);

/// Elements in the dimensions from `first` up to `last`.
std::size_t element_count(const Shape& shape, std::size_t first, std::size_t last);

/// Row-major.
Shape strides_of(const Shape& shape);

/// Counts a negative axis from the end. Throws td3::Error if it is out of range.
std::size_t resolve_axis(std::int64_t axis, std::size_t rank);

/// NumPy's rule. Throws td3::Error for shapes that do not fit.
Shape broadcast(const Shape& a, const Shape& b);

/// The elements of a view of `shape` that starts at `offset` and moves by `strides`.
Indices strided_indices(const Shape& shape, const Shape& strides, std::int64_t offset = 0);

std::string to_string(const Shape& shape);

}  // namespace td3::detail::plan
