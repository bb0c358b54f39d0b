// Measures how far rounded weights take a policy's action from its float32 one.
#pragma once

#include "runtime/backend.hpp"

namespace td3::detail::weights {

/// The largest difference between the actions of `rounded` and `exact`, on seeded episodes in which
/// each keeps its own memory. The observations span the contract's ranges, or where it has none,
/// those of its check vectors. It returns as soon as it has seen more than `enough`.
double largest_error(const Policy& exact, const Backend& rounded, std::size_t episodes,
                     double enough);

/// The same on so few episodes that it only serves to compare one rounding with another.
double rough_error(const Policy& exact, const Backend& rounded);

}  // namespace td3::detail::weights
