#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "td3/abi.hpp"

namespace td3 {

/// The newest policy format that this build reads.
inline constexpr int format_version = 1;

using Metadata = std::map<std::string, std::string>;

/// A named run of observation elements, such as one key of a Dict observation.
struct Term {
  std::string name;
  std::size_t offset = 0;
  std::size_t size = 0;
};

/// What a policy file says about its inputs and outputs. An empty list means unknown.
struct Contract {
  std::size_t observation_size = 0;
  std::size_t action_size = 0;
  std::size_t state_size = 0;

  std::vector<std::string> observation_names;
  std::vector<std::string> action_names;
  std::vector<Term> observation_terms;

  /// The range seen in training; infinite where it is unknown. One per element, like the bounds.
  std::vector<float> observation_low, observation_high;
  /// Infinite where the action is unbounded.
  std::vector<float> action_low, action_high;
  std::vector<float> safe_action;
  /// Numbers that the controller needs, one per action, such as "stiffness".
  std::map<std::string, std::vector<float>> extras;

  /// Seconds between two steps.
  std::optional<double> period;

  /// Row after row. With memory they are one sequence, starting from a zero state.
  std::vector<float> check_observations;
  std::vector<double> check_actions;
  /// The largest difference from a check action that a back end may show, per action.
  std::vector<double> tolerance;

  /// False for a bare ONNX file: only its sizes are known, and its checksum is merely computed.
  bool sealed = false;
  std::uint64_t checksum = 0;

  /// The `td3.*` entries that all of the above was read from.
  Metadata metadata;
};

}  // namespace td3
