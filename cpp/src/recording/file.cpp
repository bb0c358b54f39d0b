#include "recording/file.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace td3::detail {
namespace {

constexpr std::size_t batch_words = 1 << 16;

/// Tells a whole record from the zeros or stale bytes that a power cut leaves.
std::uint32_t check_word(const std::uint32_t* words, std::size_t count) {
  std::uint32_t sum = 0x54443352;
  for (std::uint32_t i = 0; i < count; ++i) sum += words[i] * (2 * i + 1);
  return sum;
}

Error failed(const std::filesystem::path& path, int number) {
  return Error(path.string() + ": " +
               (number == EEXIST
                    ? "it exists, and a recording never overwrites a file. Choose another name"
                    : std::generic_category().message(number)));
}

}  // namespace

RecordingFile::RecordingFile(std::shared_ptr<const Ring> ring, const std::filesystem::path& path)
    : ring_(std::move(ring)),
      path_(path),
      batch_(std::max(batch_words, ring_->record_words() + 1)) {
  file_.reset(std::fopen(path.c_str(), "wbxe"));
  if (!file_) throw failed(path, errno);
  std::setvbuf(file_.get(), nullptr, _IONBF, 0);
  const std::string& header = ring_->header();
  if (std::fwrite(header.data(), header.size(), 1, file_.get()) != 1) throw failed(path, errno);
  next_ = ring_->added();
  next_ -= std::min<std::uint64_t>(next_, ring_->capacity());
}

void RecordingFile::drain() noexcept {
  const std::size_t words = ring_->record_words();
  const std::uint64_t end = ring_->added(), first = next_;
  std::uint64_t done = 0;
  next_ = failure_ ? end : std::max(next_, end - std::min<std::uint64_t>(end, ring_->capacity()));
  while (next_ < end) {
    std::size_t count = 0;
    for (; next_ < end && count < batch_.size() / (words + 1); ++next_) {
      std::uint32_t* const record = &batch_[count * (words + 1)];
      if (!ring_->read(next_, record)) continue;
      record[words] = check_word(record, words);
      ++count;
    }
    const std::size_t whole =
        failure_ ? 0 : std::fwrite(batch_.data(), 4 * (words + 1), count, file_.get());
    if (whole < count && !failure_) failure_ = errno ? errno : EIO;
    done += whole;
  }
  written += done;
  dropped += end - first - done;
}

void RecordingFile::close() {
  if (!file_) return;
  if (!failure_ && fsync(fileno(file_.get())) != 0) failure_ = errno;
  if (std::fclose(file_.release()) != 0 && !failure_) failure_ = errno;
  if (failure_) throw failed(path_, failure_);
}

}  // namespace td3::detail
