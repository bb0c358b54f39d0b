#include "recording/ring.hpp"

#include <chrono>
#include <cmath>
#include <cstring>

#include "text.hpp"

namespace td3::detail {
namespace {

constexpr std::uint32_t recording_version = 1;
constexpr std::size_t leading_words = 11, most_bytes = std::size_t{1} << 30;

template <class Clock>
std::int64_t nanoseconds() noexcept {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

template <class Number>
void append(std::string& to, Number number) {
  to.append(reinterpret_cast<const char*>(&number), sizeof number);
}

std::size_t slot_words(std::size_t capacity, std::size_t words) {
  if (capacity > most_bytes / 4 / words) {
    throw Error(join("record_steps of ", capacity, " would take more than the limit of ",
                     most_bytes, " bytes"));
  }
  return capacity * words;
}

/// Each store is a release, so that a reader who sees it also sees that the record was begun.
class Writer {
 public:
  explicit Writer(std::atomic<std::uint32_t>* to) noexcept : to_(to) {}

  template <class Number>
  void put(Number number) noexcept {
    std::uint32_t words[sizeof number / 4];
    std::memcpy(words, &number, sizeof number);
    for (const std::uint32_t word : words) (to_++)->store(word, std::memory_order_release);
  }

  void put(const float* values, std::size_t size) noexcept {
    for (std::size_t i = 0; i < size; ++i) put(values ? values[i] : NAN);
  }

 private:
  std::atomic<std::uint32_t>* to_;
};

}  // namespace

Ring::Ring(const Interface& interface, std::uint64_t checksum, std::size_t capacity)
    : observations_(interface.observation_size),
      state_(interface.record_state_size),
      actions_(interface.action_size),
      words_(leading_words + observations_ + state_ + 2 * actions_),
      capacity_(capacity),
      header_("TD3REC\r\n"),
      slots_(slot_words(capacity_, words_)) {
  for (auto& word : slots_) word.store(1, std::memory_order_relaxed);  // so that every page exists

  std::string names;
  for (const auto* list : {&interface.options.observation_names, &interface.options.action_names}) {
    append(names, static_cast<std::uint32_t>(list->size()));
    for (const std::string& name : *list) {
      append(names, static_cast<std::uint32_t>(name.size()));
      names += name;
    }
  }
  names.append(sizeof(StepRange), '\0');
  append(header_, recording_version);
  for (const std::size_t size :
       {observations_, state_, actions_, std::size_t{interface.ratio}, names.size()}) {
    append(header_, static_cast<std::uint32_t>(size));
  }
  append(header_, checksum);
  append(header_, interface.period.value_or(0));
  append(header_,
         nanoseconds<std::chrono::system_clock>() - nanoseconds<std::chrono::steady_clock>());
  header_ += names;
}

void Ring::add(const Record& record) noexcept {
  const std::uint64_t number = added_.load(std::memory_order_relaxed);
  begun_.store(number + 1, std::memory_order_relaxed);
  Writer writer(&slots_[number % capacity_ * words_]);
  writer.put(number);
  writer.put(nanoseconds<std::chrono::steady_clock>());
  writer.put(record.checksum);
  writer.put(record.age);
  writer.put(static_cast<std::uint32_t>(record.status.fault) | record.flags << 8 |
             record.status.warnings << 16);
  writer.put(record.status.element);
  writer.put(static_cast<std::uint32_t>(record.state.size()));
  writer.put(record.observation, observations_);
  writer.put(record.state.data(), record.state.size());
  writer.put(nullptr, state_ - record.state.size());
  writer.put(record.proposed, actions_);
  writer.put(record.action, actions_);
  added_.store(number + 1, std::memory_order_release);
}

void Ring::prefetch() const noexcept {
  const auto* slot = &slots_[added_.load(std::memory_order_relaxed) % capacity_ * words_];
  for (std::size_t i = 0; i < words_; i += 16) __builtin_prefetch(slot + i, 1);
}

bool Ring::read(std::uint64_t number, std::uint32_t* words) const noexcept {
  const std::atomic<std::uint32_t>* slot = &slots_[number % capacity_ * words_];
  for (std::size_t i = 0; i < words_; ++i) words[i] = slot[i].load(std::memory_order_acquire);
  return begun_.load(std::memory_order_relaxed) <= number + capacity_;
}

}  // namespace td3::detail
