// Steps in a child process that the kernel kills at its first system call, and that counts mallocs.
#include <doctest/doctest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <fstream>
#include <limits>

#include "control_loop.hpp"
#include "kernels/dispatch.hpp"
#include "models.hpp"
#include "runtime/native.hpp"
#include "runtime/policy_file.hpp"
#include "td3/runner.hpp"
#include "weights/tolerance.hpp"

namespace {
volatile std::size_t heap_calls = 0;
}

extern "C" {
void* __libc_malloc(std::size_t);
void* __libc_calloc(std::size_t, std::size_t);
void* __libc_realloc(void*, std::size_t);
void* __libc_memalign(std::size_t, std::size_t);
void __libc_free(void*);

void* malloc(std::size_t size) noexcept { return ++heap_calls, __libc_malloc(size); }
void* calloc(std::size_t n, std::size_t size) noexcept {
  return ++heap_calls, __libc_calloc(n, size);
}
void* realloc(void* old, std::size_t size) noexcept {
  return ++heap_calls, __libc_realloc(old, size);
}
void* aligned_alloc(std::size_t to, std::size_t size) noexcept {
  return ++heap_calls, __libc_memalign(to, size);
}
int posix_memalign(void** block, std::size_t to, std::size_t size) noexcept {
  return (*block = aligned_alloc(to, size)) ? 0 : ENOMEM;
}
void free(void* block) noexcept { ++heap_calls, __libc_free(block); }
}

namespace {

enum Outcome { clean, used_the_heap, wrong_result, no_filter, made_a_system_call };

bool forbid_system_calls() {
  sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)};
  const sock_fprog program = {4, rules};
  return prctl(PR_SET_DUMPABLE, 0) == 0 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

template <class Work>
Outcome watched(Work work) {
  const pid_t child = fork();
  if (child == 0) {
    if (!forbid_system_calls()) _exit(no_filter);
    heap_calls = 0;
    const bool right = work();
    _exit(heap_calls ? used_the_heap : right ? clean : wrong_result);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  if (WIFEXITED(status)) return static_cast<Outcome>(WEXITSTATUS(status));
  return WTERMSIG(status) == SIGSYS ? made_a_system_call : wrong_result;
}

td3::RunnerOptions with_everything() {
  td3::RunnerOptions options;
  options.max_change = {0.1f};
  options.max_age = 100;
  options.observation_limit = 100;
  options.record_steps = 64;
  return options;
}

/// Good steps of floats and of doubles, held faults, latches, resets, and a swap.
Outcome step_many_times(const td3::Policy& policy) {
  constexpr int steps = 100'000;
  td3::RunnerOptions options = with_everything();
  if (watched([] { return std::chrono::steady_clock::now().time_since_epoch().count() > 0; }) !=
      clean) {
    MESSAGE("without the recorder: on this kernel, reading the clock is a system call");
    options.record_steps = 0;
  }
  td3::Runner runner(policy, options);
  runner.swap(policy);
  test::Floats observation = test::upright(policy.contract()), action(policy.action_size());
  std::vector<double> doubles(observation.begin(), observation.end()), wide_action(action.size());
  return watched([&] {
    int good = 0;
    for (int step = 0; step < steps; ++step) {
      observation[0] = step % 100 >= 90 ? std::numeric_limits<float>::quiet_NaN() : 0.5f;
      doubles[0] = step % 100 >= 90 ? 1e39 : 0.5;
      if (step % 7 == 0) runner.prepare();
      good +=
          (step % 2 ? runner.step(doubles, wide_action, 0) : runner.step(observation, action, 0))
              .ok();
      if (step % 100 == 99) runner.reset();
    }
    return good == steps / 10 * 9 && runner.counters().swaps == 1;
  });
}

long page_faults() {
  rusage usage = {};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

long faults_in_first_steps(const td3::Policy& policy) {
  td3::Runner runner(policy, with_everything());
  test::Floats observation = test::upright(policy.contract(), 0.1f), action(policy.action_size());
  const long before = (page_faults(), page_faults());
  bool ok = true;
  for (int step = 0; step < 100; ++step) {
    if (step % 2) runner.prepare();
    ok &= runner.step(observation, action, 0).ok();
  }
  const long after = page_faults();
  REQUIRE(ok);
  return after - before;
}

long resident_pages() {
  long size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident;
}

}  // namespace

// First, while this process has not run a step yet.
TEST_CASE("the first steps after loading meet no page fault") {
  std::mt19937 random(4);
  CHECK(faults_in_first_steps(
            td3::Policy::from_bytes(test::Network({900, 900, 9}, "Elu", random).file)) == 0);
  for (const std::string& file : test::real_policies()) {
    CAPTURE(file);
    CHECK(faults_in_first_steps(td3::Policy::load(file)) == 0);
  }
}

TEST_CASE("ten million steps leave memory flat") {
  td3::Runner runner(test::amplifier(), with_everything());
  test::Floats observation(3, 1), action(3);
  const long before = (resident_pages(), resident_pages());
  heap_calls = 0;
  for (int step = 0; step < 10'000'000; ++step) (void)runner.step(observation, action, 0);
  const std::size_t calls = heap_calls;
  CHECK(calls == 0);
  CHECK(resident_pages() <= before + 512);  // the kernel may merge pages into a huge one
  CHECK(runner.counters().evaluations == 10'000'000);
}

TEST_CASE("the watch sees an allocation and a system call") {
  CHECK(watched([] { return test::number_field(1, -1).append(99, 'x').size() > 99; }) ==
        used_the_heap);
  CHECK(watched([] { return syscall(SYS_getpid) > 0; }) == made_a_system_call);
}

TEST_CASE("100,000 steps, the first included, make no allocation and no system call") {
  std::mt19937 random(3);
  const test::Network network({17, 130, 130, 6}, "Relu", random);
  for (const std::string& set : td3::instruction_sets()) {
    CAPTURE(set);
    CHECK(step_many_times(td3::Policy::from_bytes(network.file, {set})) == clean);
  }
  CHECK(step_many_times(test::accumulator()) == clean);
  for (const std::string& file : test::real_policies()) {
    CAPTURE(file);
    CHECK(step_many_times(td3::Policy::load(file)) == clean);
  }
}

TEST_CASE("steps with int8 weights make no allocation and no system call") {
  std::mt19937 random(5);
  const test::Network network({17, 130, 130, 6}, "Elu", random);
  using namespace td3::detail;
  const PolicyFile file(network.file);
  auto plan = weights::rounded(file.make_plan(), kernels::Format::int8);
  auto backend = std::make_shared<NativeBackend>(std::move(plan), kernels::choose(""));
  CHECK(step_many_times(make_policy(file.contract(6), std::move(backend))) == clean);
}

TEST_CASE("each fault of a legged policy makes no allocation and no system call") {
  td3::Runner runner(test::walker());
  CHECK(watched([&] { return test::meets_every_legged_fault(runner); }) == clean);
}

TEST_CASE("finding and correcting the starting pose makes no allocation and no system call") {
  td3::RunnerOptions options;
  options.max_change = {0.01f};
  td3::Runner runner(test::walker(), options);
  const auto starts_at_the_pose = [&] {
    float action[1] = {};
    for (const float position : {NAN, 3.0f, 1.0f, 1.0f}) {
      const float observation[] = {0, 0, 0, 0, 0, -1, position};
      (void)runner.step(observation, action);
    }
    return std::abs(action[0] - 1) < 0.02f;
  };
  CHECK(watched(starts_at_the_pose) == clean);
}

TEST_CASE("the ros2_control controller's update makes no allocation and no system call") {
  // With cmd_vel in place of the gyroscope, it has each kind of source.
  const td3::Policy policy = test::walker(
      {{"action_names", R"(["knee"])"},
       {"observation_term_kinds", R"(["velocity_command", "gravity", "joint_position"])"}});
  for (const std::string gains : {"interfaces", "effort"}) {
    td3_controller::Settings settings;
    settings.imu = "imu";
    settings.terms = {{"joint_pos", {"knee/position"}}};
    settings.gains = gains;
    if (gains == "effort") settings.max_effort = {10};
    td3_controller::ControlLoop loop(policy, settings, 0.002);
    std::fill(loop.states().begin(), loop.states().end(), 0.0);
    double& w = loop.states()[3] = 1;
    loop.activate();
    const auto runs_latches_and_resets = [&] {
      for (int update = 0; update < 10'000; ++update) {
        const int phase = update % 1000;
        if (phase == 0) loop.set_cmd_vel({0.1, 0, 0});
        if (phase == 100) loop.note_failed_write(0);
        if (phase == 200) loop.trip();
        w = phase >= 700 && phase < 800 ? 0 : 1;
        if (phase == 300 || phase == 900) loop.request_reset();
        loop.update(0.002);
      }
      loop.deactivate();
      return loop.report().counters.latches == 20 && loop.report().status.ok();
    };
    CHECK(watched(runs_latches_and_resets) == clean);
  }
}
