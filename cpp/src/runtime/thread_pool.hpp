// Threads that help with a batch. They stay for a moment after it, in case another follows at once,
// and then end: none is left spinning beside a control loop, or missing after a fork.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>

namespace td3::detail {

/// How long a thread waits for more work before it ends.
using Linger = std::chrono::microseconds;

/// About what it takes to start a thread on an idle processor.
inline constexpr Linger thread_start{150};

/// The processors that the calling thread may run on.
std::size_t processors();

/// Calls `work(0)`, and on other threads any of `work(1)` to `work(helpers)` that can begin before
/// that ends. So `work` must take its tasks from a shared list, and must not throw. Unless the work
/// `is_long`, threads are only started for calls that come back to back.
void share_work(std::size_t helpers, bool is_long, const std::function<void(std::size_t)>& work,
                Linger linger = thread_start);

}  // namespace td3::detail
