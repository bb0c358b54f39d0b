#pragma once

#include <string>

namespace td3_controller {

/// Names for one joint differ in case, in the word "joint", and in calling a wheel a foot.
std::string plain_name(std::string joint);

/// Whether an extra is that gain, under any of the names that the guard knows it by.
bool is_stiffness(const std::string& extra);
bool is_damping(const std::string& extra);

}  // namespace td3_controller
