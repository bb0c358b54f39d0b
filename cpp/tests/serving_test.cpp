#include <doctest/doctest.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "serving/caller.hpp"

using namespace td3::detail::serving;
using namespace std::chrono_literals;

namespace {

/// Both ends of a connection.
struct Pair {
  explicit Pair(bool shared, std::shared_ptr<Spinners> spinners = nullptr) {
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    memory = make_shared_memory(1 << 16);
    client = shared ? shared_channel(ends[0], memory, Side::client)
                    : socket_channel(ends[0], Side::client);
    server = shared ? shared_channel(ends[1], memory, Side::server, spinners)
                    : socket_channel(ends[1], Side::server);
  }
  ~Pair() {
    for (const int descriptor : {ends[0], ends[1], memory}) ::close(descriptor);
  }

  /// Returns the request's sequence number.
  std::uint32_t take() {
    const auto request = server->peek(Clock::now() + 30s);
    REQUIRE(request);
    server->pop(*request);
    return request->sequence;
  }

  int ends[2], memory;
  std::shared_ptr<Channel> client, server;
};

}  // namespace

TEST_CASE("a late reply is never the next request's") {
  for (const bool shared : {false, true}) {
    Pair pair(shared);
    Caller caller(pair.client);
    caller.post(Kind::step, 7, "first");
    const std::uint32_t first = pair.take();
    CHECK(!caller.peek(Clock::now() + 1ms));

    caller.post(Kind::step, 7, "second");
    pair.server->send({Kind::action, first, 7, "late"});
    CHECK(!caller.peek(Clock::now() + 1ms));
    pair.server->send({Kind::action, pair.take(), 7, "timely"});
    const auto reply = caller.peek(Clock::now() + 30s);
    REQUIRE(reply);
    CHECK(std::string(reply->payload) == "timely");
  }
}

TEST_CASE("a frame that is overwritten in shared memory is never seen torn") {
  Pair pair(true);
  constexpr std::uint32_t last = 20'000;
  std::thread writer([&] {
    for (std::uint32_t i = 1; i <= last; ++i) {
      pair.client->send({Kind::step, i, 0, std::string(20'000 + i % 100, char(i))});
      if (i % 16 == 0) std::this_thread::yield();
    }
  });
  std::size_t torn = 0;
  for (std::uint32_t seen = 0; seen < last;) {
    const auto frame = pair.server->peek(Clock::now() + 60s);
    if (!frame) break;
    torn += frame->sequence <= seen ||
            frame->payload != std::string(20'000 + frame->sequence % 100, char(frame->sequence));
    seen = frame->sequence;
    pair.server->pop(*frame);
  }
  writer.join();
  CHECK(torn == 0);
}

TEST_CASE("nonsense in shared memory is an error, and the memory cannot be taken away") {
  Pair pair(true);
  CHECK(::ftruncate(pair.memory, 0) != 0);
  void* const mapped = ::mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, pair.memory, 0);
  std::memset(mapped, 0xFE, 4096);
  ::munmap(mapped, 4096);
  CHECK_THROWS_AS(pair.server->peek(Clock::now() + 30s), ProtocolError);
  CHECK_THROWS_AS(pair.client->send({Kind::step, 1, 0, std::string(1 << 17, 'x')}), ProtocolError);
  CHECK_THROWS_AS(shared_channel(pair.ends[0], pair.ends[0], Side::client), ProtocolError);
}

TEST_CASE("the end of the peer ends a wait") {
  for (const bool shared : {false, true}) {
    Pair pair(shared);
    ::shutdown(pair.ends[1], SHUT_RDWR);
    CHECK_THROWS_AS(pair.client->peek(Clock::now() + 1h), Disconnected);
  }
}

TEST_CASE("no more threads spin than are allowed to") {
  const auto spinners = std::make_shared<Spinners>();
  spinners->free = 1;
  {
    Pair first(true, spinners), second(true, spinners);
    for (Pair* pair : {&first, &second}) {
      pair->client->send({Kind::step, 1, 0, ""});
      pair->take();
      CHECK(!pair->server->peek(Clock::now() + 1ms));
      CHECK(spinners->free == 0);
    }
  }
  CHECK(spinners->free == 1);
}

TEST_CASE("a server takes no request while its replies are not being read") {
  Pair pair(false);
  const std::string large(4 << 20, 'x');
  pair.server->send({Kind::contract, 1, 0, large});
  pair.client->send({Kind::step, 2, 0, ""});
  CHECK(!pair.server->peek(Clock::now() + 1ms));
  CHECK(pair.server->is_busy());

  std::thread server([&] { pair.server->peek(Clock::now() + 60s); });
  const auto reply = pair.client->peek(Clock::now() + 60s);
  server.join();
  CHECK((reply && reply->payload == large));
  CHECK(pair.take() == 2);
}
