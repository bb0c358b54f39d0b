#pragma once

#include "recording/ring.hpp"

namespace td3::detail {

/// A recording being written from a ring, by one thread at a time. Unless it has been kept, or
/// closed without a failure, the file is removed again.
class RecordingFile {
 public:
  /// Throws td3::Error if the file exists or cannot be made.
  RecordingFile(std::shared_ptr<const Ring> ring, const std::filesystem::path& path);

  /// Hands the new records to the operating system. Those that it refuses are dropped.
  void drain() noexcept;
  /// From here on the file stays, whatever fails.
  void keep() noexcept { file_.is_kept = true; }
  /// Puts it on the disk. Throws td3::Error if any write has failed.
  void close();

  /// Any thread.
  std::atomic<std::uint64_t> written{0}, dropped{0};

 private:
  struct NewFile {
    explicit NewFile(const std::filesystem::path& where);
    NewFile(const NewFile&) = delete;
    ~NewFile();

    std::filesystem::path path;
    int descriptor;
    bool is_kept = false;
  };

  /// Returns how many bytes the file took.
  std::size_t write_at(std::uint64_t offset, const void* data, std::size_t size) noexcept;
  void append(std::size_t records) noexcept;

  std::shared_ptr<const Ring> ring_;
  std::vector<std::uint32_t> batch_;
  NewFile file_;
  StepRange steps_;
  std::uint64_t next_ = 0;
  bool header_is_current_ = false;
  /// The first errno.
  int failure_ = 0;
};

}  // namespace td3::detail
