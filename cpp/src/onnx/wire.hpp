// Protocol Buffers' wire format. Every read is checked against the end of its message.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "td3/error.hpp"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "td3 needs a little-endian processor");

namespace td3::detail::onnx {

[[noreturn]] inline void malformed(const std::string& cause) {
  throw Error("not a whole ONNX file (" + cause + "). If it was copied or downloaded, do so again");
}

/// Walks one message, field by field.
class Fields {
 public:
  explicit Fields(std::string_view bytes) : rest_(bytes) {}

  bool next() {
    if (rest_.empty()) return false;
    const std::uint64_t tag = take_varint(rest_);
    number_ = tag >> 3;
    wire_ = static_cast<Wire>(tag & 7);
    if (number_ == 0) malformed("a field has the number 0");
    switch (wire_) {
      case Wire::varint: value_ = take_varint(rest_); break;
      case Wire::fixed64: payload_ = take(8); break;
      case Wire::sized: payload_ = take(take_varint(rest_)); break;
      case Wire::fixed32: payload_ = take(4); break;
      default: malformed("a field has an unknown encoding");
    }
    return true;
  }

  std::uint64_t number() const { return number_; }

  std::int64_t integer() const {
    expect(Wire::varint);
    return static_cast<std::int64_t>(value_);
  }

  std::string_view bytes() const {
    expect(Wire::sized);
    return payload_;
  }

  /// One element of a repeated integer field, or a packed run of them.
  void append_to(std::vector<std::int64_t>& list, std::size_t most) const {
    const auto add = [&](std::uint64_t value) {
      if (list.size() >= most) {
        throw Error("a list is longer than the limit of " + std::to_string(most));
      }
      list.push_back(static_cast<std::int64_t>(value));
    };
    if (wire_ == Wire::varint) return add(value_);
    for (std::string_view run = bytes(); !run.empty();) add(take_varint(run));
  }

  /// The same for floats (width 4) or doubles (width 8), as their bytes.
  std::string_view fixed(std::size_t width) const {
    if (wire_ != Wire::sized) expect(width == 4 ? Wire::fixed32 : Wire::fixed64);
    if (payload_.size() % width != 0) malformed("a list of numbers ends within a number");
    return payload_;
  }

 private:
  enum class Wire { varint = 0, fixed64 = 1, sized = 2, fixed32 = 5 };

  void expect(Wire wire) const {
    if (wire_ != wire) malformed("a field has the wrong encoding");
  }

  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) malformed("it is truncated: a field runs past the end");
    const std::string_view part = rest_.substr(0, static_cast<std::size_t>(size));
    rest_.remove_prefix(part.size());
    return part;
  }

  static std::uint64_t take_varint(std::string_view& bytes) {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      if (bytes.empty()) malformed("it is truncated within a number");
      const auto byte = static_cast<unsigned char>(bytes.front());
      bytes.remove_prefix(1);
      value |= std::uint64_t{byte & 0x7Fu} << shift;
      if (byte < 0x80) return value;
    }
    malformed("a number is longer than ten bytes");
  }

  std::string_view rest_, payload_;
  std::uint64_t number_ = 0, value_ = 0;
  Wire wire_ = Wire::varint;
};

}  // namespace td3::detail::onnx
