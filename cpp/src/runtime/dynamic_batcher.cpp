#include "runtime/dynamic_batcher.hpp"

#include <algorithm>

namespace td3::detail {

class DynamicBatcher::Member final : public Engine {
 public:
  explicit Member(DynamicBatcher& batcher) : batcher_(batcher) {}

  Status run(const float* observation, const float* state, float* action,
             float* next_state) noexcept override {
    row = {observation, state, action, next_state, 1};
    batcher_.submit(*this);
    return has_failed ? Status{Fault::backend_failed} : Status{};
  }

  std::string failure() const override { return reason; }

  Batch row{};
  Member* next = nullptr;
  bool is_done = false, has_failed = false;
  std::string reason;

 private:
  DynamicBatcher& batcher_;
};

DynamicBatcher::DynamicBatcher(const Contract& contract, std::size_t capacity,
                               std::function<void(const Batch&)> run)
    : observation_size_(contract.observation_size),
      state_size_(contract.state_size),
      action_size_(contract.action_size),
      capacity_(capacity),
      run_(std::move(run)),
      observations_(capacity * observation_size_),
      states_(capacity * state_size_),
      actions_(capacity * action_size_),
      next_states_(capacity * state_size_) {
  taken_.reserve(capacity);
}

std::unique_ptr<Engine> DynamicBatcher::make_engine() { return std::make_unique<Member>(*this); }

void DynamicBatcher::submit(Member& member) {
  std::unique_lock lock(mutex_);
  member.next = nullptr;
  member.is_done = false;
  (first_ ? last_->next : first_) = &member;
  last_ = &member;
  while (!member.is_done) {
    if (is_running_) {
      finished_.wait(lock);
      continue;
    }
    taken_.clear();
    for (; first_ && taken_.size() < capacity_; first_ = first_->next) taken_.push_back(first_);
    is_running_ = true;
    lock.unlock();
    run_taken();
    lock.lock();
    is_running_ = false;
    for (Member* each : taken_) each->is_done = true;
    finished_.notify_all();
  }
}

void DynamicBatcher::run_taken() noexcept {
  const std::size_t rows = taken_.size();
  for (std::size_t i = 0; i < rows; ++i) {
    const Batch& row = taken_[i]->row;
    std::copy_n(row.observations, observation_size_, observations_.data() + i * observation_size_);
    std::copy_n(row.states, state_size_, states_.data() + i * state_size_);
    taken_[i]->has_failed = false;
  }
  try {
    run_({observations_.data(), states_.data(), actions_.data(), next_states_.data(), rows});
  } catch (const std::exception& error) {
    for (Member* each : taken_) {
      each->has_failed = true;
      each->reason = error.what();
    }
    return;
  }
  for (std::size_t i = 0; i < rows; ++i) {
    const Batch& row = taken_[i]->row;
    std::copy_n(actions_.data() + i * action_size_, action_size_, row.actions);
    std::copy_n(next_states_.data() + i * state_size_, state_size_, row.next_states);
  }
}

}  // namespace td3::detail
