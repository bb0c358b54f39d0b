#pragma once

#include "runtime/backend.hpp"

namespace td3::detail {

/// Tries what a wild sample does to the memory, in about 150 evaluations. Not real-time.
MemoryKind probe_memory(const Contract& contract, Engine& engine);

/// The mean of the check vectors' observations, and each element's greatest distance from it.
struct OrdinaryObservation {
  explicit OrdinaryObservation(const Contract& contract);
  std::vector<float> centre, spread;
};

}  // namespace td3::detail
