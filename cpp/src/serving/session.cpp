#include "serving/session.hpp"

#include <algorithm>
#include <cstring>

#include "text.hpp"

namespace td3::detail::serving {
namespace {

using namespace std::chrono_literals;

// How often a waiting thread looks up, and how long a frame may still take once the server stops.
constexpr auto tick = 100ms;
constexpr auto grace = 2s;

double seconds(Clock::duration span) { return std::chrono::duration<double>(span).count(); }

}  // namespace

void Statistics::add(double seconds, Fault fault, std::uint32_t warnings) noexcept {
  const auto bucket = std::lower_bound(bounds.begin(), bounds.end(), seconds) - bounds.begin();
  buckets[static_cast<std::size_t>(bucket)].fetch_add(1, std::memory_order_relaxed);
  nanoseconds.fetch_add(static_cast<std::uint64_t>(seconds * 1e9), std::memory_order_relaxed);
  if (fault != Fault::none) faults[std::size_t(fault)].fetch_add(1, std::memory_order_relaxed);
  if (warnings & observation_out_of_range) out_of_range.fetch_add(1, std::memory_order_relaxed);
  if (warnings & observation_outside_space) outside_space.fetch_add(1, std::memory_order_relaxed);
}

std::optional<Frame> Session::next(Channel& channel) {
  const Time start = Clock::now();
  for (Time now = start, at_rest = start;; now = Clock::now()) {
    if (!last_call_ && *stopping_) last_call_ = now + grace;
    if (last_call_ && now > *last_call_) return {};
    const bool leaving = last_call_ && !channel.is_busy();
    if (const auto frame = channel.peek(leaving ? now : now + tick)) return frame;
    if (channel.is_busy()) {
      if (now - at_rest < stall_) continue;
      throw ProtocolError(join("a frame has been under way for ", seconds(stall_), " s"));
    }
    if (leaving) return {};
    at_rest = Clock::now();
    if (at_rest - start > idle_) {
      throw ProtocolError(join("the connection has been idle for ", seconds(idle_), " s"));
    }
  }
}

std::optional<Frame> Session::answer_steps(Channel& channel, const Contract& contract,
                                           const Evaluate& evaluate, const Prepare& prepare,
                                           const Flag& retired, Statistics& statistics) {
  std::vector<float> request(contract.observation_size + contract.state_size);
  std::vector<float> reply(contract.action_size + contract.state_size);
  const std::size_t request_bytes = request.size() * sizeof(float);
  const std::string_view reply_bytes(reinterpret_cast<const char*>(reply.data()),
                                     reply.size() * sizeof(float));
  // It never shrinks: a step for the policy before a reload must still be told of the new one.
  channel.max_payload = std::max(channel.max_payload, request_bytes);
  for (;;) {
    const std::optional<Frame> frame = next(channel);
    if (frame && frame->kind == Kind::prepare) {
      channel.pop(*frame);
      prepare(request.data(), reply.data());
      continue;
    }
    if (!frame || frame->kind != Kind::step || frame->checksum != contract.checksum || retired) {
      return frame;
    }
    if (frame->payload.size() != request_bytes) {
      throw ProtocolError(
          join("a step has ", request_bytes, " bytes, not ", frame->payload.size()));
    }
    const Time start = Clock::now();
    std::memcpy(request.data(), frame->payload.data(), request_bytes);
    channel.pop(*frame);
    const Status status = evaluate(request.data(), reply.data());
    statistics.add(seconds(Clock::now() - start), status.fault, status.warnings);
    if (status.ok()) {
      channel.send({Kind::action, frame->sequence, contract.checksum, reply_bytes});
      std::copy_n(reply.data() + contract.action_size, contract.state_size,
                  request.data() + contract.observation_size);  // what the next will probably hold
    } else {
      channel.send({Kind::fault, frame->sequence, contract.checksum, write_fault(status)});
    }
  }
}

}  // namespace td3::detail::serving
