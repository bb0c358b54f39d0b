#include "td3/realtime.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <system_error>

#include "text.hpp"

namespace td3 {
namespace {

using detail::join;

/// Bin i of the histogram ends at `least` * `growth`^i seconds.
constexpr double least = 1e-7, growth = 1.05;
constexpr std::size_t bins = 512;
/// Nanoseconds that wait(runner) allows for waking up. What is not needed of them is spent
/// spinning.
constexpr std::int64_t least_margin = 10'000, most_margin = 1'000'000;

std::string reason(int number) { return std::generic_category().message(number); }

template <class Resource>
std::string limit_of(Resource resource, rlim_t unit) {
  rlimit limit = {};
  getrlimit(resource, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? "unlimited" : join(limit.rlim_cur / unit);
}

std::int64_t now() noexcept {
  timespec time = {};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return std::int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

void sleep_until(std::int64_t deadline) noexcept {
  const timespec time = {time_t(deadline / 1'000'000'000), long(deadline % 1'000'000'000)};
  while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, nullptr) == EINTR) continue;
}

std::int64_t spin_until(std::int64_t deadline) noexcept {
  std::int64_t time = now();
  while (time < deadline) time = now();
  return time;
}

}  // namespace

void lock_memory() {
  if (mlockall(MCL_CURRENT | MCL_FUTURE) == 0) return;
  const int number = errno;
  throw Error(join("memory cannot be locked: ", reason(number), ". The limit (ulimit -l) is ",
                   limit_of(RLIMIT_MEMLOCK, 1024),
                   " KiB. Raise memlock in /etc/security/limits.conf, or grant CAP_IPC_LOCK"));
}

void set_priority(int priority) {
  if (priority < 1 || priority > 99)
    throw Error(join("a priority is from 1 to 99, not ", priority));
  sched_param parameters = {};
  parameters.sched_priority = priority;
  if (const int number = pthread_setschedparam(pthread_self(), SCHED_FIFO, &parameters)) {
    throw Error(join("the priority ", priority, " cannot be set: ", reason(number),
                     ". The limit (ulimit -r) is ", limit_of(RLIMIT_RTPRIO, 1),
                     ". Raise rtprio in /etc/security/limits.conf, or grant CAP_SYS_NICE"));
  }
}

void set_affinity(const std::vector<int>& processors) {
  if (processors.empty()) throw Error("set_affinity needs at least one processor");
  cpu_set_t wanted, before, granted;
  CPU_ZERO(&wanted);
  for (const int processor : processors) {
    if (processor < 0 || processor >= CPU_SETSIZE)
      throw Error(join("there is no processor ", processor));
    CPU_SET(std::size_t(processor), &wanted);
  }
  // Linux drops the processors that it does not allow, and fails only if none is left.
  sched_getaffinity(0, sizeof before, &before);
  CPU_ZERO(&granted);
  if (sched_setaffinity(0, sizeof wanted, &wanted) == 0)
    sched_getaffinity(0, sizeof granted, &granted);
  for (const int processor : processors) {
    if (CPU_ISSET(std::size_t(processor), &granted)) continue;
    sched_setaffinity(0, sizeof before, &before);
    throw Error(join("processor ", processor,
                     " does not exist, is offline, or is outside this process's cpuset"));
  }
}

FixedRate::FixedRate(double period) : period_(period), histogram_(bins) {
  if (!(period >= 1e-6 && period <= 3600)) {
    throw Error(join("a loop's period is from 1e-6 to 3600 seconds, not ", period));
  }
}

std::int64_t FixedRate::deadline() const noexcept {
  return start_ + std::llround(static_cast<double>(cycles_ + missed_) * period_ * 1e9);
}

std::uint64_t FixedRate::wait() noexcept {
  if (cycles_ == 0) start_ = now();
  sleep_until(deadline());
  return begin_cycle(now());
}

bool FixedRate::await_call(int call) noexcept {
  called_ = now();
  if (cycles_ == 0) return true;
  const std::int64_t due = deadline(), needed = costs_[1] + (call == 0 ? costs_[0] : 0);
  const std::int64_t alarm =
      due - std::min<std::int64_t>(needed + margin_, std::llround(period_ * 0.5e9));
  if (call == 0 && called_ < alarm) {
    sleep_until(alarm);
    called_ = now();
    // At these rates, the margin settles where about one cycle in two hundred needs more.
    const bool is_short = called_ + costs_[0] > due;
    margin_ = std::clamp(is_short ? margin_ + margin_ / 2 : margin_ - margin_ / 512, least_margin,
                         most_margin);
    if (called_ < due) return true;  // the action still comes sooner than after a cold step
  }
  if (called_ + costs_[call] > due) {
    costs_[call] -= costs_[call] / 64;  // so that it is measured again in the end
    return false;
  }
  if (call == 1) called_ = spin_until(due - needed);
  return true;
}

void FixedRate::end_call(int call) noexcept {
  // It follows the slower calls, but not one that was interrupted.
  const std::int64_t taken = now() - called_;
  std::int64_t& cost = costs_[call];
  cost = cycles_ == 0 ? taken : std::clamp(taken, cost - cost / 64, 2 * cost + 1000);
}

std::uint64_t FixedRate::spin() noexcept {
  if (cycles_ == 0) start_ = now();
  return begin_cycle(spin_until(deadline()));
}

std::uint64_t FixedRate::begin_cycle(std::int64_t time) noexcept {
  const double late = std::max(static_cast<double>(time - deadline()) / 1e9, 0.0);
  const auto left_out = static_cast<std::uint64_t>(late / period_);
  const double bin = std::ceil(std::log(std::max(late / least, 1.0)) / std::log(growth));
  ++histogram_[std::min(static_cast<std::size_t>(bin), bins - 1)];
  latest_ = std::max(latest_, late);
  ++cycles_;
  missed_ += left_out;
  return left_out;
}

Jitter FixedRate::jitter() const noexcept {
  const auto quantile = [&](double share) {
    std::uint64_t seen = histogram_[0];
    std::size_t bin = 0;
    while (static_cast<double>(seen) < share * static_cast<double>(cycles_))
      seen += histogram_[++bin];
    return std::min(least * std::pow(growth, bin), latest_);
  };
  return {cycles_, missed_, quantile(0.5), quantile(0.99), latest_};
}

}  // namespace td3
