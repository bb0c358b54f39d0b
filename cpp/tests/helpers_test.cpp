#include <doctest/doctest.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <thread>

#include "td3/realtime.hpp"

namespace {

/// Whether `work` fails with these words, in a process without privileges or allowances.
template <class Work>
bool fails_without_privilege(const char* words, Work work) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit none = {0, 0};
    setrlimit(RLIMIT_MEMLOCK, &none);
    setrlimit(RLIMIT_RTPRIO, &none);
    if (geteuid() == 0 && setuid(65534) != 0) _exit(2);
    try {
      work();
    } catch (const td3::Error& error) {
      _exit(std::strstr(error.what(), words) ? 0 : 1);
    }
    _exit(1);
  }
  int status = 1;
  return waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

TEST_CASE("a helper that is refused says what would allow it") {
  CHECK(fails_without_privilege("(ulimit -r) is 0", [] { td3::set_priority(50); }));
#ifndef TD3_SANITIZED  // AddressSanitizer replaces mlockall with a function that does nothing
  CHECK(fails_without_privilege("CAP_IPC_LOCK", td3::lock_memory));
#endif
  CHECK_THROWS_WITH(td3::set_priority(100), doctest::Contains("from 1 to 99"));
}

TEST_CASE("an affinity is set whole or not at all") {
  std::thread([] {
    const int here = sched_getcpu();
    cpu_set_t before, after;
    sched_getaffinity(0, sizeof before, &before);
    CHECK_THROWS_WITH(td3::set_affinity({here, CPU_SETSIZE - 1}),
                      doctest::Contains("does not exist"));
    sched_getaffinity(0, sizeof after, &after);
    CHECK(CPU_EQUAL(&before, &after));
    td3::set_affinity({here});
    sched_getaffinity(0, sizeof after, &after);
    CHECK((CPU_COUNT(&after) == 1 && CPU_ISSET(std::size_t(here), &after)));
  }).join();
}

TEST_CASE("a fixed rate is never early, and leaves out the deadlines that it overran") {
  using namespace std::chrono;
  td3::FixedRate rate(0.001);
  const auto start = steady_clock::now();
  std::uint64_t missed = 0;
  for (int cycle = 0; cycle < 20; ++cycle) {
    missed += rate.wait();
    if (cycle == 5) std::this_thread::sleep_for(milliseconds(10));
  }
  const td3::Jitter jitter = rate.jitter();
  CHECK(jitter.cycles == 20);
  CHECK(jitter.missed == missed);
  CHECK(missed >= 9);
  CHECK(steady_clock::now() - start >= milliseconds(19 + missed));
  CHECK((jitter.median <= jitter.p99 && jitter.p99 == jitter.max && jitter.max >= 0.009));
  CHECK_THROWS_AS(td3::FixedRate(NAN), td3::Error);
}

TEST_CASE(
    "a fixed rate prepares a runner before the deadline, but not in a cycle that is overdue") {
  using namespace std::chrono;
  struct {
    int calls = 0;
    void prepare() noexcept { ++calls; }
  } runner;
  td3::FixedRate rate(0.005);
  const auto start = steady_clock::now();
  std::uint64_t missed = rate.wait(runner);
  CHECK(runner.calls == 2);
  // A busy machine may wake it too late many times.
  while (runner.calls < 6 && rate.jitter().cycles < 2000) missed += rate.wait(runner);
  CHECK(runner.calls >= 6);
  CHECK(steady_clock::now() - start >= milliseconds(5 * (rate.jitter().cycles - 1 + missed)));

  const int before = runner.calls;
  std::this_thread::sleep_for(milliseconds(20));
  CHECK(rate.wait(runner) >= 2);
  CHECK(runner.calls == before);
}
