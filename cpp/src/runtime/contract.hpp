// The one reader of the contract.
#pragma once

#include <string_view>

#include "td3/contract.hpp"

namespace td3::detail {

/// From a file's `td3.*` entries, once their checksum over `graph` (a canonical form) is verified.
Contract read_sealed_contract(const Metadata& metadata, std::string_view graph);

/// For a file without any: only the sizes are known.
Contract bare_contract(std::size_t observation_size, std::size_t action_size,
                       std::string_view graph);

/// From Contract::metadata of a policy that was verified elsewhere, such as on a server.
Contract read_contract(const Metadata& metadata);

}  // namespace td3::detail
