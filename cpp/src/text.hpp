// Pieces of error messages.
#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <string_view>

namespace td3::detail {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

/// A name from a file, made fit for a message: short, printable ASCII, in quotes.
inline std::string quote(std::string_view name) {
  constexpr std::size_t longest = 80;
  std::string text = "'";
  for (const char c : name.substr(0, longest)) text += (c >= ' ' && c <= '~') ? c : '?';
  return text + (name.size() > longest ? "...'" : "'");
}

}  // namespace td3::detail
