// The JSON that contract values use: a number, or a flat list of numbers or of strings.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace td3::detail::json {

// Each throws td3::Error unless the whole text is of its kind. The locale plays no part.

double number(std::string_view text);
/// `null` gives an empty element.
std::vector<std::optional<double>> numbers(std::string_view text);
std::vector<std::string> strings(std::string_view text);

bool is_utf8(std::string_view text);

}  // namespace td3::detail::json
