// tests/serve/test_recording.py reads the files in full.
#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <thread>

#include "models.hpp"
#include "recording/ring.hpp"
#include "scratch.hpp"
#include "td3/recorder.hpp"

using namespace test;

namespace {

td3::RunnerOptions keeping(std::size_t steps) {
  td3::RunnerOptions options;
  options.record_steps = steps;
  return options;
}

void run(td3::Runner& runner, int steps) {
  Floats action(3);
  for (int i = 0; i < steps; ++i) (void)runner.step(Floats(3, 1), action);
}

/// While it lives, no file grows beyond `room` bytes.
class FullDisk {
 public:
  explicit FullDisk(rlim_t room) {
    getrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit small = {room, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
  }
  ~FullDisk() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_ = {};
};

}  // namespace

TEST_CASE("a record that is overwritten while it is read is never taken for whole") {
  using namespace td3::detail;
  Ring ring(Interface(amplifier().contract(), keeping(2)), 0, 2);
  std::atomic<bool> done{false};
  std::thread writer([&] {
    for (float n = 0; !done; n = n < 1e6f ? n + 1 : 0) {
      const float values[] = {n, n, n};
      ring.add({0, 0, {}, 0, values, {nullptr, 0}, values, values});
      if (ring.added() % 64 == 0) std::this_thread::yield();
    }
  });
  std::vector<std::uint32_t> words(ring.record_words());
  int torn = 0;
  for (int whole = 0; whole < 100'000;) {
    const std::uint64_t added = ring.added();
    if (added < 2 || !ring.read(added - 2, words.data())) continue;
    ++whole;
    torn += words[0] != std::uint32_t(added - 2) || words.back() != words[words.size() - 9];
  }
  done = true;
  writer.join();
  CHECK(torn == 0);
}

TEST_CASE("every step is either written or counted as dropped") {
  td3::Runner runner(amplifier(), keeping(8));
  const ScratchFile file;
  td3::Recorder recorder(runner, file.path);
  run(runner, 50'000);
  recorder.close();
  CHECK(recorder.written() >= 8);
  CHECK(recorder.dropped() == 50'000 - recorder.written());
  CHECK(std::filesystem::file_size(file.path) > 84 * recorder.written());
}

TEST_CASE("a full disk is reported when the recorder closes, and the steps go on") {
  td3::Runner runner(amplifier(), keeping(1000));
  const ScratchFile file;
  td3::Recorder recorder(runner, file.path);
  {
    const FullDisk full(2000);
    run(runner, 500);
    while (recorder.written() + recorder.dropped() < 500) std::this_thread::yield();
  }
  const std::uint64_t before = recorder.written();
  run(runner, 100);
  CHECK_THROWS_WITH(recorder.close(), doctest::Contains("File too large"));
  CHECK(before < 25);
  CHECK(recorder.written() == before + 100);
  CHECK(recorder.dropped() == 500 - before);
}

TEST_CASE("a dump that fails leaves no file, so it can be tried again") {
  td3::Runner runner(amplifier(), keeping(100));
  run(runner, 100);
  const ScratchFile file;
  for (const rlim_t room : {0u, 30u, 2000u}) {
    bool threw = false;
    try {
      const FullDisk full(room);
      runner.dump(file.path);
    } catch (const td3::Error&) {
      threw = true;
    }
    CHECK(threw);
    CHECK(!std::filesystem::exists(file.path));
  }
  runner.dump(file.path);
  CHECK(std::filesystem::file_size(file.path) > 84 * 100);
}

TEST_CASE("a forked child is told that it is not recorded, and does not hang") {
  td3::Runner runner(amplifier(), keeping(100));
  const ScratchFile file;
  auto recorder = std::make_unique<td3::Recorder>(runner, file.path);
  run(runner, 5);
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    run(runner, 7);
    try {
      recorder->close();
    } catch (const td3::Error&) {
      recorder.reset();
      _exit(0);
    }
    _exit(1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  run(runner, 5);
  recorder->close();
  CHECK(recorder->written() == 10);
}

TEST_CASE("the record has the observation, also where the action overwrites it") {
  td3::Runner runner(amplifier(2), keeping(1));
  Floats both = {1, 2, 3}, recorded(9);
  REQUIRE(runner.step(both, both).ok());
  const ScratchFile file;
  runner.dump(file.path);
  std::ifstream(file.path)
      .seekg(-40, std::ios::end)
      .read(reinterpret_cast<char*>(recorded.data()), 36);
  CHECK(recorded == Floats{1, 2, 3, 2, 4, 6, 2, 4, 6});
}

TEST_CASE("a recording needs record_steps, and never overwrites a file") {
  const ScratchFile file;
  CHECK_THROWS_WITH(td3::Runner(amplifier()).dump(file.path), doctest::Contains("record_steps"));
  const td3::Runner runner(amplifier(), keeping(8));
  runner.dump(file.path);
  CHECK_THROWS_WITH((void)td3::Recorder(runner, file.path), doctest::Contains("never overwrites"));
}
