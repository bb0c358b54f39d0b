// The client's side of one connection.
#pragma once

#include "serving/channel.hpp"

namespace td3::detail::serving {

/// Numbers its requests, so that a late reply is never taken for a later request's.
class Caller {
 public:
  explicit Caller(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  void post(Kind kind, std::uint64_t checksum, std::string_view payload) {
    checksum_ = checksum;
    channel_->send({kind, ++sequence_, checksum, payload});
  }

  /// It has no reply, and so takes no number.
  void post_prepare() { channel_->send({Kind::prepare, sequence_, checksum_, {}}); }

  /// As Channel::peek, for the reply to the last request. An error, and news of another policy,
  /// hold whichever request they answer.
  std::optional<Frame> peek(Time until) {
    for (;;) {
      const std::optional<Frame> frame = channel_->peek(until);
      if (!frame || frame->sequence == sequence_ || frame->kind == Kind::error ||
          (frame->kind == Kind::contract && frame->checksum != checksum_)) {
        return frame;
      }
      channel_->pop(*frame);
      if (Clock::now() > until) return {};
    }
  }

  void pop(const Frame& frame) noexcept { channel_->pop(frame); }

 private:
  std::shared_ptr<Channel> channel_;
  std::uint32_t sequence_ = 0;
  std::uint64_t checksum_ = 0;
};

}  // namespace td3::detail::serving
