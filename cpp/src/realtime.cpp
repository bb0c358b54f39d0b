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

std::uint64_t FixedRate::wait() noexcept {
  if (cycles_ == 0) start_ = now();
  const double due = static_cast<double>(cycles_ + missed_) * period_;
  sleep_until(start_ + std::llround(due * 1e9));
  const double late = std::max(static_cast<double>(now() - start_) / 1e9 - due, 0.0);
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
