// tests/serve/test_recording.py reads the files in full.
#include <doctest/doctest.h>
#include <sys/resource.h>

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

}  // namespace

TEST_CASE("a record that is overwritten while it is read is never taken for whole") {
  using namespace td3::detail;
  Ring ring(Interface(amplifier().contract(), keeping(2)), 0);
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
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, SIG_IGN);
  const rlimit small = {2000, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  td3::Recorder recorder(runner, file.path);
  run(runner, 500);
  std::string failure;
  try {
    recorder.close();
  } catch (const td3::Error& error) {
    failure = error.what();
  }
  setrlimit(RLIMIT_FSIZE, &before);
  CHECK(failure.find("File too large") != std::string::npos);
  CHECK(recorder.written() < 25);
  CHECK(recorder.dropped() == 500 - recorder.written());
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
  CHECK_THROWS_WITH(td3::Recorder(runner, file.path), doctest::Contains("never overwrites"));
}
