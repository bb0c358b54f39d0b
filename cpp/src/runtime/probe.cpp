#include "runtime/probe.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "floats.hpp"

namespace td3::detail {
namespace {

// A small throw shows growth that a clip will end, and a large one growth that starts far out.
constexpr float throws[] = {10, -1000};
constexpr std::size_t periods = 48, longest_history = 1024;

/// One run of the policy, from empty memory.
class Episode {
 public:
  Episode(const Contract& contract, Engine& engine)
      : engine_(engine),
        action_(contract.action_size),
        state_(contract.state_size),
        next_(state_) {}

  Fault step(const std::vector<float>& observation) {
    if (!engine_.run(observation.data(), state_.data(), action_.data(), next_.data()).ok()) {
      (void)engine_.failure();  // which a back end would otherwise keep for the next caller
      return Fault::backend_failed;
    }
    state_.swap(next_);
    return first_non_finite(state_.data(), state_.size()) < 0 ? Fault::none
                                                              : Fault::non_finite_state;
  }

  double magnitude() const { return largest_magnitude(state_.data(), state_.size()); }

  double distance(const Episode& other) const {
    double most = 0;
    for (std::size_t i = 0; i < state_.size(); ++i)
      most = std::max(most, std::abs(double{state_[i]} - other.state_[i]));
    return most;
  }

 private:
  Engine& engine_;
  std::vector<float> action_, state_, next_;
};

/// An episode with one wild sample, beside one without.
struct Trial {
  Episode episode;
  double distance = 0;
  /// By period, the greatest distance so far.
  std::vector<double> furthest = {};
  std::optional<MemoryKind> verdict = {};

  void compare(const Episode& calm, std::size_t state_size) {
    const double before = std::exchange(distance, episode.distance(calm));
    furthest.push_back(std::max(distance, furthest.empty() ? 0 : furthest.back()));
    const std::size_t period = furthest.size() - 1;
    if (distance == 0) {
      // A history drops a sample whole. Feedback lets it fade, until rounding ends it.
      const bool is_dropped = period == 0 || before > 1e-4 * calm.magnitude();
      verdict = is_dropped ? MemoryKind::history : MemoryKind::feedback;
    } else if (period == periods && has_grown(calm)) {
      verdict = MemoryKind::unstable;
    } else if (period >= periods &&
               (distance != before || period > std::min(state_size, longest_history))) {
      verdict = MemoryKind::feedback;
    }
  }

  bool has_grown(const Episode& calm) const {
    // A chain of integrators grows by the same factor whenever the time doubles.
    const double early = furthest[periods / 2] / furthest[periods / 4];
    const double late = furthest[periods] / furthest[periods / 2];
    const bool is_polynomial = late < 1.25 * early && early < 1.25 * late;
    return !is_polynomial && distance > 2 * furthest[periods / 8] &&
           episode.magnitude() > 2 * calm.magnitude();
  }
};

}  // namespace

OrdinaryObservation::OrdinaryObservation(const Contract& contract) {
  const std::size_t size = contract.observation_size;
  const std::size_t rows = contract.check_observations.size() / size;
  for (std::size_t i = 0; i < size; ++i) {
    const auto at = [&](std::size_t row) {
      return double{contract.check_observations[row * size + i]};
    };
    double mean = 0, most = 0.01;
    for (std::size_t row = 0; row < rows; ++row) mean += at(row) / double(rows);
    for (std::size_t row = 0; row < rows; ++row) most = std::max(most, std::abs(at(row) - mean));
    centre.push_back(float(mean));
    spread.push_back(float(most));
  }
}

MemoryKind probe_memory(const Contract& contract, Engine& engine) {
  if (contract.state_size == 0) return MemoryKind::history;
  if (contract.check_observations.empty()) return MemoryKind::feedback;
  const auto [centre, spread] = OrdinaryObservation(contract);
  Episode calm(contract, engine);
  // The wild sample comes second, since the first may fill a whole history.
  if (calm.step(centre) != Fault::none) return MemoryKind::feedback;
  std::vector<Trial> trials(std::size(throws), Trial{calm});
  const auto is_open = [](const Trial& trial) { return !trial.verdict; };
  for (bool is_first = true; std::any_of(trials.begin(), trials.end(), is_open); is_first = false) {
    if (calm.step(centre) != Fault::none) return MemoryKind::feedback;
    for (std::size_t t = 0; t < trials.size(); ++t) {
      if (trials[t].verdict) continue;
      std::vector<float> observation = centre;
      for (std::size_t i = 0; is_first && i < centre.size(); ++i)
        observation[i] +=
            std::copysign(spread[i], contract.check_observations[i] - centre[i]) * throws[t];
      const Fault fault = trials[t].episode.step(observation);
      if (fault == Fault::none) {
        trials[t].compare(calm, contract.state_size);
      } else {
        const bool overflowed = fault == Fault::non_finite_state && !is_first;
        trials[t].verdict = overflowed ? MemoryKind::unstable : MemoryKind::feedback;
      }
    }
  }
  MemoryKind worst = MemoryKind::history;
  for (const Trial& trial : trials) worst = std::max(worst, *trial.verdict);
  return worst;
}

}  // namespace td3::detail
