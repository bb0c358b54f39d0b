#include "td3/status.hpp"

namespace td3 {

const char* to_string(Fault fault) noexcept {
  switch (fault) {
    case Fault::none: return "none";
    case Fault::non_finite_observation: return "non_finite_observation";
    case Fault::non_finite_action: return "non_finite_action";
    case Fault::non_finite_state: return "non_finite_state";
    case Fault::stale_observation: return "stale_observation";
    case Fault::observation_beyond_limit: return "observation_beyond_limit";
    case Fault::wrong_size: return "wrong_size";
    case Fault::missed_deadline: return "missed_deadline";
    case Fault::backend_failed: return "backend_failed";
    case Fault::tilted: return "tilted";
    case Fault::tripped: return "tripped";
    case Fault::frozen_observation: return "frozen_observation";
    case Fault::runaway: return "runaway";
  }
  return "unknown";
}

}  // namespace td3
