#include "recording/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

#include "text.hpp"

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

RecordingFile::NewFile::NewFile(const std::filesystem::path& where)
    : path(where), descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor < 0) throw failed(path, errno);
}

RecordingFile::NewFile::~NewFile() {
  if (descriptor < 0) return;
  // By now the name may be another file's.
  struct stat ours, named;
  if (!is_kept && fstat(descriptor, &ours) == 0 && lstat(path.c_str(), &named) == 0 &&
      ours.st_dev == named.st_dev && ours.st_ino == named.st_ino) {
    unlink(path.c_str());
  }
  ::close(descriptor);
}

RecordingFile::RecordingFile(std::shared_ptr<const Ring> ring, const std::filesystem::path& path)
    : ring_(std::move(ring)),
      batch_(std::max(batch_words, ring_->record_words() + 1)),
      file_(path) {
  const std::string& header = ring_->header();
  if (write_at(0, header.data(), header.size()) < header.size()) throw failed(path, failure_);
  steps_.first = steps_.end = ring_->added();
}

std::size_t RecordingFile::write_at(std::uint64_t offset, const void* data,
                                    std::size_t size) noexcept {
  std::size_t done = 0;
  while (done < size) {
    const ssize_t more = pwrite(file_.descriptor, static_cast<const char*>(data) + done,
                                size - done, static_cast<off_t>(offset + done));
    if (more > 0) {
      done += static_cast<std::size_t>(more);
    } else if (more == 0 || errno != EINTR) {
      if (!failure_) failure_ = more == 0 ? EIO : errno;
      break;
    }
  }
  return done;
}

void RecordingFile::append(std::size_t records) noexcept {
  const std::size_t size = 4 * (ring_->record_words() + 1);
  const auto end = [&] { return ring_->header().size() + written * size; };
  const std::size_t done = write_at(end(), batch_.data(), records * size);
  written += done / size;
  // Should this fail too, the next record covers the part of one.
  if (done % size) std::ignore = ftruncate(file_.descriptor, static_cast<off_t>(end()));
}

void RecordingFile::drain() noexcept {
  const std::size_t words = ring_->record_words();
  const std::uint64_t end = ring_->added();
  header_is_current_ &= end == steps_.end;
  steps_.end = end;
  next_ = std::max(next_, end - std::min<std::uint64_t>(end, ring_->capacity()));
  while (next_ < end) {
    std::size_t count = 0;
    for (; next_ < end && count < batch_.size() / (words + 1); ++next_) {
      std::uint32_t* const record = &batch_[count * (words + 1)];
      if (!ring_->read(next_, record)) continue;
      // Of the steps from before the file was made, it begins with the first that is still there.
      steps_.first = std::min(steps_.first, next_);
      record[words] = check_word(record, words);
      ++count;
    }
    append(count);
  }
  dropped = steps_.end - steps_.first - written;
  // Writing in place takes no room, so the header tells of the steps that a full disk has refused.
  if (!header_is_current_) {
    header_is_current_ =
        write_at(ring_->header().size() - sizeof steps_, &steps_, sizeof steps_) == sizeof steps_;
  }
}

void RecordingFile::close() {
  if (file_.descriptor < 0) return;
  if (fsync(file_.descriptor) != 0 && !failure_) failure_ = errno;
  if (failure_ && !file_.is_kept) throw failed(file_.path, failure_);
  if (::close(std::exchange(file_.descriptor, -1)) != 0 && !failure_) failure_ = errno;
  if (!failure_) return;
  throw Error(join(failed(file_.path, failure_).what(), ". The recording has ", written.load(),
                   " steps, and lacks ", dropped.load()));
}

}  // namespace td3::detail
