#include "runtime/json.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <locale>
#include <sstream>

#include "td3/error.hpp"

namespace td3::detail::json {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  bool accept(std::string_view token) {
    skip_space();
    if (rest_.substr(0, token.size()) != token) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void finish() {
    skip_space();
    if (!rest_.empty()) throw Error("text follows the value");
  }

  double number() {
    skip_space();
    const std::string_view token = rest_.substr(0, rest_.find_first_not_of("+-.0123456789eE"));
    rest_.remove_prefix(token.size());
    double value = 0;
#ifdef __cpp_lib_to_chars
    const auto [end, failure] = std::from_chars(token.data(), token.data() + token.size(), value);
    const bool whole = failure == std::errc() && end == token.data() + token.size();
#else
    std::istringstream stream{std::string(token)};
    stream.imbue(std::locale::classic());
    const bool whole = stream >> value && stream.eof();
#endif
    if (!whole) throw Error("a finite number was expected");
    return value;
  }

  std::string string() {
    if (!accept("\"")) throw Error("a string was expected");
    std::string text;
    for (char c = take(); c != '"'; c = take()) {
      if (c == '\\') {
        escape(text);
      } else {
        text += c;
      }
    }
    return text;
  }

  template <class Read>
  auto list(Read read) {
    std::vector<decltype(read())> items;
    if (!accept("[")) throw Error("a list was expected");
    if (!accept("]")) {
      do items.push_back(read());
      while (accept(","));
      if (!accept("]")) throw Error("the list is not closed");
    }
    finish();
    return items;
  }

 private:
  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  char take() {
    if (rest_.empty()) throw Error("a string is not closed");
    const char c = rest_.front();
    rest_.remove_prefix(1);
    return c;
  }

  std::uint32_t code_unit() {
    const char digits[4] = {take(), take(), take(), take()};
    std::uint32_t unit = 0;
    if (std::from_chars(digits, digits + 4, unit, 16).ptr != digits + 4) bad_escape();
    return unit;
  }

  [[noreturn]] static void bad_escape() { throw Error("a string has an invalid escape"); }

  void escape(std::string& text) {
    const char kind = take();
    if (kind != 'u') {
      const std::size_t at = std::string_view("\"\\/bfnrt").find(kind);
      if (at == std::string_view::npos) bad_escape();
      text += "\"\\/\b\f\n\r\t"[at];
      return;
    }
    std::uint32_t point = code_unit();
    if (point >> 11 == 0xD800 >> 11) {  // the first half of a surrogate pair
      if (point >= 0xDC00 || take() != '\\' || take() != 'u') bad_escape();
      const std::uint32_t low = code_unit();
      if (low >> 10 != 0xDC00 >> 10) bad_escape();
      point = 0x10000 + ((point & 0x3FF) << 10 | (low & 0x3FF));
    }
    const int tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    constexpr std::uint32_t lead[] = {0x00, 0xC0, 0xE0, 0xF0};
    text += static_cast<char>(lead[tail] | point >> 6 * tail);
    for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80 | (point >> 6 * i & 0x3F));
  }

  std::string_view rest_;
};

}  // namespace

double number(std::string_view text) {
  Parser parser(text);
  const double value = parser.number();
  parser.finish();
  return value;
}

std::vector<std::optional<double>> numbers(std::string_view text) {
  Parser parser(text);
  return parser.list([&]() -> std::optional<double> {
    if (parser.accept("null")) return std::nullopt;
    return parser.number();
  });
}

std::vector<std::string> strings(std::string_view text) {
  Parser parser(text);
  return parser.list([&] { return parser.string(); });
}

bool is_utf8(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const auto lead = static_cast<unsigned char>(text[at++]);
    if (lead < 0x80) continue;
    const std::size_t tail = 1u + (lead >= 0xE0) + (lead >= 0xF0);
    if (lead < 0xC0 || lead > 0xF4 || tail > text.size() - at) return false;
    std::uint32_t point = lead & (0x3Fu >> tail);
    for (const char c : text.substr(at, tail)) {
      if ((c & 0xC0) != 0x80) return false;
      point = point << 6 | static_cast<std::uint32_t>(c & 0x3F);
    }
    constexpr std::uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    if (point < least[tail] || point > 0x10FFFF || point >> 11 == 0xD800 >> 11) return false;
    at += tail;
  }
  return true;
}

}  // namespace td3::detail::json
