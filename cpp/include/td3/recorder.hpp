#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "td3/runner.hpp"

namespace td3 {

/// Writes a runner's steps to a file, from a thread of its own that step() never waits for.
/// Nothing here is real-time, and the runner need not outlive it. It records until it is closed or
/// destroyed, and only in the process that made it: a forked child needs a Recorder of its own.
class Recorder {
 public:
  /// Starts with the steps that the runner still holds. Throws td3::Error if the runner has no
  /// `record_steps`, or if the file cannot be made. An existing file is never overwritten.
#if __has_cpp_attribute(nodiscard) >= 201907L
  [[nodiscard]]  // a Recorder stops when it is destroyed: keep it in a variable
#endif
  Recorder(const Runner& runner, const std::filesystem::path& path);
  Recorder(Recorder&&) noexcept;
  Recorder& operator=(Recorder&&) noexcept;
  /// Closes it, without reporting a failure.
  ~Recorder();

  /// Writes what is left. Throws td3::Error if any write has failed, as on a full disk, and in a
  /// forked child, where it leaves the file to the parent.
  void close();

  /// Any thread. The number of steps in the file.
  std::uint64_t written() const noexcept;
  /// Any thread. The number of steps that were overwritten first or could not be written.
  std::uint64_t dropped() const noexcept;

 private:
  struct Data;
  std::unique_ptr<Data> data_;
};

}  // namespace td3
