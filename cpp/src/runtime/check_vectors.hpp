#pragma once

#include "runtime/backend.hpp"

namespace td3::detail {

/// The most that an action is off in the contract's check vectors; NaN if it has none. Throws
/// td3::Error if the engine fails.
double check_vector_error(const Contract& contract, Engine& engine);

/// The same, but it also throws for an action that is not within the contract's own tolerance.
double pass_check_vectors(const Contract& contract, Engine& engine);

}  // namespace td3::detail
