// What a file may ask of the loader. docs/policy-file.md states the same figures.
#pragma once

#include <cstddef>

namespace td3::detail::limits {

inline constexpr std::size_t file_bytes = std::size_t{256} << 20;
inline constexpr std::size_t nodes = 50'000;
/// Names, attributes, tensors and other records, over the whole file.
inline constexpr std::size_t records = 500'000;
inline constexpr int nesting = 16;
inline constexpr std::size_t rank = 16;
/// Elements in one stored tensor.
inline constexpr std::size_t stored_elements = std::size_t{64} << 20;
/// Elements in one observation, action, state or computed tensor.
inline constexpr std::size_t computed_elements = std::size_t{4} << 20;
/// Elements that planning may create: this many, and `work_per_stored` for each one in the file.
inline constexpr std::size_t work = std::size_t{32} << 20;
inline constexpr std::size_t work_per_stored = 16;
/// What any step or view counts as at least, and how many multiplications count as one element.
inline constexpr std::size_t least_work = 128;
inline constexpr std::size_t products_per_work = 16;
inline constexpr std::size_t check_rows = 256;

}  // namespace td3::detail::limits
