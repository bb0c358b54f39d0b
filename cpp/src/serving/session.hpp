// The server's side of one connection, as far as it can go without Python.
#pragma once

#include <array>
#include <functional>

#include "serving/channel.hpp"
#include "td3/contract.hpp"

namespace td3::detail::serving {

/// Of the requests for one policy over one transport. Any thread may add and read.
struct Statistics {
  /// The upper ends of all but the last bucket, in seconds.
  static constexpr std::array<double, 17> bounds{5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4,
                                                 5e-4, 1e-3, 2.5e-3, 5e-3, 1e-2, 2.5e-2,
                                                 5e-2, 0.1,  0.25,   0.5,  1};
  void add(double seconds, Fault fault, std::uint32_t warnings) noexcept;

  std::array<std::atomic<std::uint64_t>, bounds.size() + 1> buckets{};
  std::array<std::atomic<std::uint64_t>, std::size_t(Fault::backend_failed) + 1> faults{};
  /// Requests that were answered with each of the observation's warnings.
  std::atomic<std::uint64_t> out_of_range{0}, outside_space{0};
  std::atomic<std::uint64_t> nanoseconds{0};
};

using Flag = std::atomic<bool>;

/// A request is the observation and then the state; a reply, the action and then the next state.
using Evaluate = std::function<Status(const float* request, float* reply)>;

/// Warms the caches for a request that will probably be like this one.
using Prepare = std::function<void(const float* request, float* reply)>;

class Session {
 public:
  /// A client may be silent for `idle`, and take `stall` over one frame or reply.
  Session(Clock::duration idle, Clock::duration stall, std::shared_ptr<const Flag> stopping)
      : idle_(idle), stall_(stall), stopping_(std::move(stopping)) {}

  /// Waits for a frame, and leaves it in the channel. Once the server is stopping, it gives only
  /// those that have begun to arrive, and then nothing. Throws as the channel does.
  std::optional<Frame> next(Channel& channel);

  /// Answers steps with this contract's checksum until it is `retired`. Gives what next() gave
  /// last.
  std::optional<Frame> answer_steps(Channel& channel, const Contract& contract,
                                    const Evaluate& evaluate, const Prepare& prepare,
                                    const Flag& retired, Statistics& statistics);

 private:
  Clock::duration idle_, stall_;
  std::shared_ptr<const Flag> stopping_;
  std::optional<Time> last_call_;
};

}  // namespace td3::detail::serving
