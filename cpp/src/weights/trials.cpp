#include "weights/trials.hpp"

#include <algorithm>
#include <random>

#include "floats.hpp"
#include "td3/runner.hpp"

namespace td3::detail::weights {
namespace {

constexpr std::size_t episode_steps = 64, rough_episodes = 4;
// Large errors are rare, so a search goes on from the worst step of one episode in so many.
constexpr std::size_t episodes_per_search = 8, search_steps = 256;

using Floats = std::vector<float>;

/// The standard fixes its generators' numbers, but not its distributions'.
class Random {
 public:
  float uniform() { return static_cast<float>(bits_() >> 40) * 0x1p-24f; }
  /// Nearly normal, within 3.5 deviations: the sum of four uniform numbers.
  float normal() {
    std::uint64_t bits = bits_(), sum = 0;
    for (int i = 0; i < 4; ++i, bits >>= 16) sum += bits & 0xFFFF;
    return (static_cast<float>(sum) * 0x1p-16f - 2) * 1.732f;
  }

 private:
  std::mt19937_64 bits_;
};

/// Where one element of the observation is tried.
struct Element {
  Element(const Contract& contract, std::size_t i)
      : low(std::max(contract.observation_warning_low[i], contract.observation_limit_low[i])),
        high(std::min(contract.observation_warning_high[i], contract.observation_limit_high[i])) {
    const std::size_t size = contract.observation_size;
    const std::size_t rows = contract.check_observations.size() / size;
    double sum = 0, squares = 0;
    for (std::size_t row = 0; row < rows; ++row) sum += contract.check_observations[row * size + i];
    const double mean = sum / double(rows);
    for (std::size_t row = 0; row < rows; ++row)
      squares += std::pow(contract.check_observations[row * size + i] - mean, 2);
    spread = float(std::sqrt(squares / double(std::max<std::size_t>(rows - 1, 1))));
    // So few samples cannot tell a small mean from zero, where a robot at rest is.
    centre = within(std::abs(mean) > spread ? float(mean) : 0);
    has_range = std::isfinite(high - low);
    if (has_range) return;
    low = std::max(low, centre - 4 * spread);
    high = std::min(high, centre + 4 * spread);
  }

  float within(float value) const { return std::min(std::max(value, low), high); }

  float low, high, centre, spread;
  bool has_range;
};

/// One policy in one episode.
struct Player {
  Floats state, next_state, action;

  explicit Player(const Contract& contract)
      : state(contract.state_size), next_state(state), action(contract.action_size) {}

  /// Whether the guard would have an action from it. It leaves the state as it is.
  bool act(Engine& engine, const Floats& observation) {
    return engine.run(observation.data(), state.data(), action.data(), next_state.data()).ok() &&
           first_non_finite(action.data(), action.size()) < 0 &&
           first_non_finite(next_state.data(), next_state.size()) < 0;
  }
};

struct Sample {
  Floats observation;
  Player exact, rounded;
  /// Negative where the float32 policy itself has a fault.
  double error = -1;
};

class Trials {
 public:
  Trials(const Policy& exact, const Backend& rounded)
      : contract_(exact.contract()),
        exact_(backend_of(exact).make_engine()),
        rounded_(rounded.make_engine()),
        long_run_{Floats(contract_.observation_size), Player(contract_), Player(contract_)} {
    for (std::size_t i = 0; i < contract_.observation_size; ++i)
      elements_.emplace_back(contract_, i);
    if (contract_.memory_kind != MemoryKind::unstable) return;
    RunnerOptions only_runaway;
    only_runaway.observation_limit = HUGE_VALF;
    only_runaway.max_tilt = only_runaway.frozen_after.all = HUGE_VAL;
    guard_.emplace(exact, only_runaway);
  }

  /// The worst step of an episode. They take turns to stay near a check vector, to scatter around
  /// the centre, to cross all ranges, and to cross some, since one wide range may saturate the
  /// action and hide the others' errors. Half of them go on with the memory that the last such one
  /// left.
  Sample episode(std::size_t number) {
    const std::size_t size = elements_.size(), rows = contract_.check_observations.size() / size;
    const float* const check = &contract_.check_observations[number / 4 % rows * size];
    const float scale = 1.25f * random_.uniform(), share = number % 4 == 3 ? random_.uniform() : 1;
    const float kept = contract_.state_size && number / 4 % 2 ? 1 - random_.uniform() / 4 : 0;
    std::vector<bool> crosses;
    for (const Element& e : elements_) crosses.push_back(e.has_range && random_.uniform() < share);
    const bool goes_on = !guard_ && number / 8 % 2;
    Sample fresh = long_run_;
    fresh.exact = fresh.rounded = Player(contract_);
    Sample &now = goes_on ? long_run_ : fresh, worst = fresh;
    worst.error = -1;
    for (std::size_t step = 0; step < episode_steps; ++step) {
      for (std::size_t i = 0; i < size; ++i) {
        if (step > 0 && kept > 0 && random_.uniform() < kept) continue;
        const Element& e = elements_[i];
        const float noise = e.spread * random_.normal();
        now.observation[i] = e.within(number % 4 == 0   ? check[i] + scale / 2 * noise
                                      : number % 4 == 1 ? e.centre + scale * noise
                                      : crosses[i] ? e.low + random_.uniform() * (e.high - e.low)
                                                   : e.centre + noise);
      }
      if (guard_ && (step == 0 || !guard_->step(now.observation, now.exact.action).ok())) {
        guard_->reset();
        (void)guard_->step(now.observation, now.exact.action);
        now.exact = now.rounded = Player(contract_);
      }
      judge(now);
      if (now.error > worst.error) worst = now;
      if (now.error < 0) continue;  // the guard keeps the memory as it was
      now.exact.state.swap(now.exact.next_state);
      now.rounded.state.swap(now.rounded.next_state);
    }
    return worst;
  }

  /// Moves the observation at random, for as long as that makes the error larger.
  double search(Sample best) {
    for (std::size_t step = 0; step < search_steps; ++step) {
      Sample next = best;
      const float reach = 0.1f * random_.uniform();
      for (std::size_t i = 0; i < elements_.size(); ++i) {
        const Element& e = elements_[i];
        const float far = 8 * std::max(std::abs(next.observation[i] - e.centre), e.spread);
        const float move = reach * std::min(e.high - e.low, far) / 4 * random_.normal();
        next.observation[i] = e.within(next.observation[i] + move);
      }
      judge(next);
      if (next.error > best.error) best = std::move(next);
    }
    return best.error;
  }

 private:
  void judge(Sample& sample) {
    sample.error = -1;
    if (!sample.exact.act(*exact_, sample.observation)) return;
    sample.error = sample.rounded.act(*rounded_, sample.observation) ? 0 : HUGE_VAL;
    for (std::size_t i = 0; i < contract_.action_size; ++i) {
      const auto bounded = [&](const Player& player) -> double {
        return std::clamp(player.action[i], contract_.action_low[i], contract_.action_high[i]);
      };
      sample.error =
          std::fmax(sample.error, std::abs(bounded(sample.exact) - bounded(sample.rounded)));
    }
  }

  const Contract& contract_;
  std::unique_ptr<Engine> exact_, rounded_;
  Sample long_run_;
  /// With no robot to answer it, unstable memory grows without end. It starts anew where the guard
  /// would stop it.
  std::optional<Runner> guard_;
  std::vector<Element> elements_;
  Random random_;
};

}  // namespace

double largest_error(const Policy& exact, const Backend& rounded, std::size_t episodes,
                     double enough) {
  Trials trials(exact, rounded);
  std::vector<Sample> worst;
  double largest = 0;
  for (std::size_t number = 0; number < episodes && largest <= enough; ++number)
    largest = std::max(largest, worst.emplace_back(trials.episode(number)).error);
  std::stable_sort(worst.begin(), worst.end(),
                   [](const Sample& a, const Sample& b) { return a.error > b.error; });
  for (std::size_t i = 0; i < episodes / episodes_per_search && largest <= enough; ++i)
    largest = std::max(largest, trials.search(worst[i]));
  return largest;
}

double rough_error(const Policy& exact, const Backend& rounded) {
  Trials trials(exact, rounded);
  double largest = 0;
  for (std::size_t number = 0; number < rough_episodes; ++number)
    largest = std::max(largest, trials.episode(number).error);
  return largest;
}

}  // namespace td3::detail::weights
