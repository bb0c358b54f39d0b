// The binary frame that client and server exchange. docs/protocols.md specifies it.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "td3/status.hpp"

namespace td3::detail::serving {

inline constexpr std::size_t header_size = 24;
/// What any request may have, and what no frame may exceed.
inline constexpr std::size_t small_payload = 4096, largest_payload = std::size_t{64} << 20;

enum class Kind : std::uint16_t { hello = 1, contract, step, action, fault, error, share, prepare };

struct Frame {
  Kind kind;
  std::uint32_t sequence;
  std::uint64_t checksum;
  std::string_view payload;
};

/// The peer broke a rule, so the connection cannot be used further.
struct ProtocolError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Fills `header_size` bytes.
void write_header(const Frame& frame, char* header) noexcept;

/// The frame that `bytes` begin with, once it is whole. Its payload points into them. Throws
/// ProtocolError as soon as they show that none will come.
std::optional<Frame> read_frame(std::string_view bytes, std::size_t max_payload);

/// The payload of a fault frame. Reading throws ProtocolError, and never gives an ok status.
std::string write_fault(const Status& status);
Status read_fault(std::string_view payload);

/// Cuts a stream of bytes into frames. It grows with what arrives, not with what a header claims.
class Decoder {
 public:
  /// Where to put the next bytes, and how many fit. It ends the life of a frame that was peeked at.
  std::pair<char*, std::size_t> room();
  void add(std::size_t count) noexcept { end_ += count; }

  std::optional<Frame> peek(std::size_t max_payload) const {
    return read_frame({bytes_.data() + begin_, end_ - begin_}, max_payload);
  }
  void pop(const Frame& frame) noexcept { begin_ += header_size + frame.payload.size(); }
  bool empty() const noexcept { return begin_ == end_; }

 private:
  std::vector<char> bytes_;
  std::size_t begin_ = 0, end_ = 0;
};

}  // namespace td3::detail::serving
