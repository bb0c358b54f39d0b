// The latest steps of a runner. docs/recording.md specifies the bytes.
#pragma once

#include <atomic>

#include "guard/interface.hpp"

namespace td3::detail {

struct Record {
  enum Flag : unsigned { latched = 1, due = 2, evaluated = 4, reset = 8, swapped = 16 };

  std::uint64_t checksum;
  double age;
  Status status;
  unsigned flags;
  /// Null, like `proposed`, is recorded as NaN.
  const float* observation;
  Span<const float> state;
  const float *proposed, *action;
};

/// The steps that a file should hold. They end its header.
struct StepRange {
  std::uint64_t first = 0, end = 0;
};

/// One thread adds, and never waits: it overwrites the oldest record. Any number may read, and find
/// out afterwards whether a record was overwritten under them.
class Ring {
 public:
  /// Throws td3::Error past the limit of its size.
  Ring(const Interface& interface, std::uint64_t checksum, std::size_t capacity);

  /// Real-time.
  void add(const Record& record) noexcept;
  /// Real-time. Brings the next record's place into the cache.
  void prefetch() const noexcept;
  /// Only before there is a reader.
  void clear() noexcept { added_.store(0); }

  /// Records are numbered from 0.
  std::uint64_t added() const noexcept { return added_.load(std::memory_order_acquire); }
  std::size_t capacity() const noexcept { return capacity_; }
  std::size_t record_words() const noexcept { return words_; }
  /// Copies a record that has been added. False if it is gone.
  bool read(std::uint64_t number, std::uint32_t* words) const noexcept;

  /// What a file starts with, up to an empty StepRange.
  const std::string& header() const noexcept { return header_; }

 private:
  std::size_t observations_, state_, actions_, words_, capacity_;
  std::string header_;
  std::vector<std::atomic<std::uint32_t>> slots_;
  /// Records begun, and finished.
  std::atomic<std::uint64_t> begun_{0}, added_{0};
};

}  // namespace td3::detail
