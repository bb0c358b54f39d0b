#pragma once

#include <cstdio>

#include "recording/ring.hpp"

namespace td3::detail {

/// A recording being written from a ring, by one thread at a time.
class RecordingFile {
 public:
  /// Throws td3::Error if the file exists or cannot be made.
  RecordingFile(std::shared_ptr<const Ring> ring, const std::filesystem::path& path);

  /// Hands the new records to the operating system. After a failure it only counts them.
  void drain() noexcept;
  /// Puts it on the disk. Throws td3::Error if any write has failed.
  void close();

  /// Any thread.
  std::atomic<std::uint64_t> written{0}, dropped{0};

 private:
  struct Closer {
    void operator()(std::FILE* file) const noexcept { std::fclose(file); }
  };

  std::shared_ptr<const Ring> ring_;
  std::filesystem::path path_;
  std::vector<std::uint32_t> batch_;
  std::unique_ptr<std::FILE, Closer> file_;
  std::uint64_t next_ = 0;
  int failure_ = 0;
};

}  // namespace td3::detail
