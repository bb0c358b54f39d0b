// The checksum: XXH64 over a canonical form of graph and contract (docs/policy-file.md).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "onnx/model.hpp"

namespace td3::detail::onnx {

inline constexpr const char* checksum_key = "td3.checksum";

std::uint64_t xxh64(std::string_view bytes, std::uint64_t seed = 0);

/// What the graph computes, whatever the order and encoding in which it was saved.
std::string canonical_form(const Model& model);

/// `graph` is a canonical form. Of `metadata`, every entry but the checksum's own is covered.
std::uint64_t checksum(std::string_view graph, const Metadata& metadata);

/// "xxh64:" and 16 hexadecimal digits.
std::string checksum_text(std::uint64_t checksum);

}  // namespace td3::detail::onnx
