#include "td3/abi.hpp"

namespace td3::detail {

bool TD3_SAME_CONTAINERS() noexcept { return true; }
bool TD3_SAME_STRINGS() noexcept { return true; }

}  // namespace td3::detail
