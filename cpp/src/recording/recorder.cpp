#include "td3/recorder.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <system_error>
#include <thread>

#include "recording/file.hpp"

namespace td3 {

struct Recorder::Data {
  Data(std::shared_ptr<const detail::Ring> ring, const std::filesystem::path& path)
      : file(std::move(ring), path) {
    file.drain();  // before the ring turns any further
    // A std::thread would inherit a real-time priority, and take 8 MB of what may be locked.
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    const int failure = pthread_create(&thread, &attributes, run, this);
    pthread_attr_destroy(&attributes);
    if (failure != 0) {
      throw Error(
          "the recorder's thread cannot start: " + std::generic_category().message(failure) +
          ". If memory is locked, raise its limit (ulimit -l)");
    }
    file.keep();
  }
  ~Data() {
    if (!is_inherited()) stop();
  }

  /// It sleeps, since a forked child would hang in destroying a condition variable with a waiter.
  static void* run(void* self) noexcept {
    Data& data = *static_cast<Data*>(self);
    for (bool last = false; !last; data.file.drain()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      last = data.stopping;
    }
    return nullptr;
  }

  void stop() {
    if (!stopping.exchange(true)) pthread_join(thread, nullptr);
  }

  /// A forked child has no such thread.
  bool is_inherited() const noexcept { return getpid() != process; }

  detail::RecordingFile file;
  const pid_t process = getpid();
  std::mutex closing;
  std::atomic<bool> stopping{false};
  pthread_t thread = {};
};

Recorder::Recorder(const Runner& runner, const std::filesystem::path& path)
    : data_(std::make_unique<Data>(runner.ring(), path)) {}
Recorder::Recorder(Recorder&&) noexcept = default;
Recorder& Recorder::operator=(Recorder&&) noexcept = default;
Recorder::~Recorder() = default;

void Recorder::close() {
  if (data_->is_inherited()) {
    throw Error(
        "the recorder belongs to the process that made it, and has not recorded the steps of this "
        "forked one. Make a recorder after the fork");
  }
  const std::lock_guard lock(data_->closing);
  data_->stop();
  data_->file.close();
}

std::uint64_t Recorder::written() const noexcept { return data_->file.written; }
std::uint64_t Recorder::dropped() const noexcept { return data_->file.dropped; }

}  // namespace td3
