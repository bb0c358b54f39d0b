#include "td3/recorder.hpp"

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <system_error>
#include <utility>

#include "recording/file.hpp"

namespace td3 {

struct Recorder::Data {
  Data(std::shared_ptr<const detail::Ring> ring, const std::filesystem::path& path)
      : file(std::move(ring), path) {
    // A std::thread would inherit a real-time priority, and take 8 MB of what may be locked.
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    const int failure = pthread_create(&thread, &attributes, run, this);
    pthread_attr_destroy(&attributes);
    if (failure == 0) return;
    std::remove(path.c_str());
    throw Error("the recorder's thread cannot start: " + std::generic_category().message(failure) +
                ". If memory is locked, raise its limit (ulimit -l)");
  }
  ~Data() { stop(); }

  static void* run(void* self) noexcept {
    Data& data = *static_cast<Data*>(self);
    for (bool last = false; !last; data.file.drain()) {
      std::unique_lock lock(data.mutex);
      last = data.wake.wait_for(lock, std::chrono::milliseconds(10), [&] { return data.stopping; });
    }
    return nullptr;
  }

  void stop() {
    {
      const std::lock_guard lock(mutex);
      if (std::exchange(stopping, true)) return;
    }
    wake.notify_one();
    pthread_join(thread, nullptr);
  }

  detail::RecordingFile file;
  std::mutex mutex;
  std::condition_variable wake;
  bool stopping = false;
  pthread_t thread = {};
};

Recorder::Recorder(const Runner& runner, const std::filesystem::path& path)
    : data_(std::make_unique<Data>(runner.ring(), path)) {}
Recorder::Recorder(Recorder&&) noexcept = default;
Recorder& Recorder::operator=(Recorder&&) noexcept = default;
Recorder::~Recorder() = default;

void Recorder::close() {
  data_->stop();
  data_->file.close();
}

std::uint64_t Recorder::written() const noexcept { return data_->file.written; }
std::uint64_t Recorder::dropped() const noexcept { return data_->file.dropped; }

}  // namespace td3
