// A client's step. The server is asked first, for what the guard is about to need, and then the
// guard runs as it always does, on an engine that hands over the reply. So the two halves can lie
// apart, and a policy can be swapped between them without a fault.
#pragma once

#include "serving/caller.hpp"
#include "td3/runner.hpp"

namespace td3::detail::serving {

class Exchange {
 public:
  /// A policy whose engine gives this exchange's replies.
  Policy policy(Contract contract) const;

  /// Starts a step. Returns whether it needs a reply: one that is latched, has a bad observation or
  /// repeats an action does not.
  bool begin(Runner& runner, Span<const float> observation, double age, Time deadline);
  /// Makes the request anew, after a swap.
  bool make_request(Runner& runner);

  std::uint64_t checksum() const noexcept { return checksum_; }
  std::string_view request() const noexcept { return request_; }
  Time deadline() const noexcept { return deadline_; }

  /// Takes an action or a fault, unless the deadline has passed. Throws ProtocolError for any other
  /// frame.
  void answer(const Frame& reply);
  void fail(Fault fault) noexcept { outcome_->status = {fault}; }

  /// The guard's step. Without an answer, it has missed its deadline.
  Status finish(Runner& runner, Span<float> action) noexcept;

  /// What the engines read.
  struct Outcome {
    Status status{Fault::missed_deadline};
    std::uint64_t checksum = 0;
    std::string reply;
  };

 private:
  std::shared_ptr<Outcome> outcome_ = std::make_shared<Outcome>();
  std::vector<float> observation_;
  double age_ = 0;
  Time deadline_;
  std::uint64_t checksum_ = 0;
  std::string request_;
  std::size_t reply_bytes_ = 0;
};

}  // namespace td3::detail::serving
