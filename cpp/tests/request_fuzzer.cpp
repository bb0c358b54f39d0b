// libFuzzer's target for what a server reads from the network: frames, and tensors in JSON.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>

#include "serving/json_tensors.hpp"
#include "serving/session.hpp"
#include "td3/error.hpp"

using namespace td3::detail::serving;

namespace {

void expect(bool holds) {
  if (!holds) std::abort();
}

/// The frames that were read, written again, and whether an error followed them.
std::pair<std::string, bool> decode(std::string_view bytes, std::size_t piece) {
  Decoder decoder;
  std::string written;
  try {
    while (!bytes.empty()) {
      const auto [place, room] = decoder.room();
      const std::size_t count = bytes.copy(place, std::min(piece, room));
      decoder.add(count);
      bytes.remove_prefix(count);
      while (const auto frame = decoder.peek(small_payload)) {
        char header[header_size];
        write_header(*frame, header);
        written.append(header, header_size).append(frame->payload);
        if (frame->kind == Kind::fault) expect(!read_fault(frame->payload).ok());
        decoder.pop(*frame);
      }
    }
  } catch (const ProtocolError&) {
    return {written, true};
  }
  return {written, false};
}

/// The server's own loop, on a real socket. Every step that it evaluates must be a whole one.
void serve(std::string_view bytes) {
  int ends[2];
  expect(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  expect(::write(ends[0], bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size()));
  ::shutdown(ends[0], SHUT_WR);
  td3::Contract contract;
  contract.observation_size = 2, contract.action_size = 1, contract.checksum = 7;
  const Evaluate evaluate = [&](const float* request, float* reply) {
    expect(bytes.find({reinterpret_cast<const char*>(request), 8}) != bytes.npos);
    *reply = request[1];
    return td3::Status{request[0] > 0 ? td3::Fault::none : td3::Fault::non_finite_action};
  };
  const Prepare prepare = [](const float* request, float* reply) { *reply = request[1]; };
  const auto channel = socket_channel(ends[1], Side::server);
  channel->max_payload = small_payload;
  const auto never = std::make_shared<Flag>(false);
  Session session(std::chrono::seconds(1), std::chrono::seconds(1), never);
  Statistics statistics;
  try {
    while (const auto other =
               session.answer_steps(*channel, contract, evaluate, prepare, *never, statistics))
      channel->pop(*other);
  } catch (const ProtocolError&) {
  } catch (const Disconnected&) {
  }
  ::close(ends[0]);
  ::close(ends[1]);
}

void lift(std::string_view json) {
  try {
    for (const Tensor& tensor : lift_tensors(json, 1024).tensors) {
      expect(tensor.values.size() == std::accumulate(tensor.shape.begin(), tensor.shape.end(),
                                                     std::size_t{1}, std::multiplies<>()));
    }
  } catch (const td3::Error&) {
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const auto whole = decode(bytes, size);
  expect(bytes.substr(0, whole.first.size()) == whole.first);
  expect(decode(bytes, 1 + size % 29) == whole);
  serve(bytes);
  lift(bytes);
  return 0;
}
