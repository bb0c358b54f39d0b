// Chooses the layers whose weights can be rounded within the user's tolerance.
#pragma once

#include "td3/policy.hpp"
#include "weights/formats.hpp"

namespace td3::detail::weights {

struct Tolerance {
  Format format;
  /// In the action's own units.
  double most;
};

/// None for float32. Throws td3::Error for two at once, or one that is not a positive number.
std::optional<Tolerance> tolerance_of(const PolicyOptions& options);

/// The plan with that format in every layer that it suits.
plan::Plan rounded(plan::Plan plan, Format format);

/// Rounds as much of `plan` as the tolerance allows, and returns the largest error that it has seen
/// with the result. `exact` is that plan in float32. Throws td3::Error if no layer can be rounded.
double round_within(Tolerance tolerance, plan::Plan& plan, const Policy& exact,
                    const kernels::Kernels& kernels);

}  // namespace td3::detail::weights
