#include "runtime/thread_pool.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace td3::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// One for the process. Whoever has set `taken` owns the fields that are not atomic.
struct Crew {
  std::atomic<bool> taken{false}, recruiting{false};
  /// Threads that exist; places that are open to them; places that are open or being worked in.
  std::atomic<std::size_t> alive{0}, open{0}, unfinished{0};
  const std::function<void(std::size_t)>* work = nullptr;
  Clock::time_point last_end;
} crew;

void help(Linger linger) noexcept {
  for (Clock::time_point idle_since = Clock::now();
       Clock::now() - idle_since < linger || crew.recruiting;) {
    std::size_t place = crew.open.load();
    if (place != 0 && crew.open.compare_exchange_weak(place, place - 1)) {
      (*crew.work)(place);
      --crew.unfinished;
      idle_since = Clock::now();
    } else {
      std::this_thread::yield();  // the caller may be waiting for this very processor
    }
  }
  --crew.alive;
}

cpu_set_t allowed_processors() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) CPU_ZERO(&allowed);
  return allowed;
}

void recruit(std::size_t helpers, Linger linger) {
  if (crew.alive >= helpers) return;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    crew.alive = crew.open = crew.unfinished = 0;
    crew.taken = crew.recruiting = false;
  });
  // Linux often starts a thread on its parent's processor, and these end before it moves them.
  cpu_set_t elsewhere = allowed_processors();
  const auto here = static_cast<std::size_t>(sched_getcpu());
  CPU_CLR(here, &elsewhere);
  crew.recruiting = true;  // a thread must not end before it has been placed
  try {
    while (crew.alive < helpers) {
      std::thread thread(help, linger);
      ++crew.alive;
      pthread_setaffinity_np(thread.native_handle(), sizeof elsewhere, &elsewhere);
      thread.detach();
    }
  } catch (const std::exception&) {  // the threads that there are do all the work
  }
  crew.recruiting = false;
}

}  // namespace

std::size_t processors() {
  const cpu_set_t allowed = allowed_processors();
  return std::max<std::size_t>(static_cast<std::size_t>(CPU_COUNT(&allowed)), 1);
}

void share_work(std::size_t helpers, bool is_long, const std::function<void(std::size_t)>& work,
                Linger linger) {
  if (helpers == 0 || crew.taken.exchange(true)) return work(0);
  crew.work = &work;
  crew.unfinished = helpers;
  crew.open = helpers;
  if (is_long || Clock::now() - crew.last_end < thread_start / 3) recruit(helpers, linger);
  work(0);
  crew.unfinished -= crew.open.exchange(0);
  for (const Clock::time_point start = Clock::now(); crew.unfinished.load() != 0;) {
    if (Clock::now() - start > linger) std::this_thread::sleep_for(thread_start / 10);
  }
  crew.last_end = Clock::now();
  crew.taken = false;
}

}  // namespace td3::detail
