#include "guard/interface.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "limits.hpp"
#include "text.hpp"

namespace td3::detail {
namespace {

using Names = std::vector<std::string>;
constexpr float infinity = std::numeric_limits<float>::infinity();
// Seconds. The times of defaults are counted in these where a policy's period is unknown.
constexpr double usual_period = 0.02;
constexpr double longest_window = 1 << 24;

void fill_out(std::vector<float>& numbers, const char* name, std::size_t size) {
  if (numbers.size() == 1) numbers.resize(size, float{numbers[0]});
  if (!numbers.empty() && numbers.size() != size) {
    throw Error(
        join(name, " has ", numbers.size(), " elements, but the policy has ", size, " actions"));
  }
  for (const float number : numbers) {
    if (number != number) throw Error(join(name, " must not be NaN"));
  }
}

Names with_terms_spelt_out(const Names& given, const Contract& contract) {
  const Names& known = contract.observation_names;
  Names names;
  for (const std::string& name : given) {
    const auto& terms = contract.observation_terms;
    const auto term =
        std::find_if(terms.begin(), terms.end(), [&](const Term& t) { return t.name == name; });
    if (term == terms.end() || known.empty()) {
      names.push_back(name);
    } else {
      names.insert(names.end(), known.data() + term->offset,
                   known.data() + term->offset + term->size);
    }
  }
  return names;
}

std::uint32_t whole_ratio(const std::optional<double>& period, double control_period) {
  if (!(control_period > 0)) throw Error("control_period must be positive");
  if (!period) {
    throw Error(
        "control_period needs the policy's period, which is unknown. Give it one with `td3 import "
        "--spec`");
  }
  const double ratio = *period / control_period, whole = std::round(ratio);
  if (!(whole >= 1 && whole <= 1e9 && std::abs(ratio - whole) <= 1e-6 * whole)) {
    throw Error(join("the policy's period of ", *period, " s is ", ratio,
                     " times the control_period of ", control_period,
                     " s. It must be a whole multiple"));
  }
  return static_cast<std::uint32_t>(whole);
}

void expect_time(const char* name, double seconds, const std::optional<double>& step) {
  if (seconds == 0) return;
  if (!step) {
    throw Error(join(name,
                     " needs the policy's period, which is unknown. Give it one with `td3 "
                     "import --spec`"));
  }
  if (!(seconds > 0 && seconds / *step <= 1e9))
    throw Error(join(name, " must be from 0 to 1e9 steps"));
}

void expect_frozen_time(double seconds, const std::optional<double>& step) {
  if (!(seconds > 0)) throw Error("frozen_after must be positive. Infinity turns it off");
  if (seconds < HUGE_VAL) expect_time("frozen_after", seconds, step);
}

void fill_out_limits(std::vector<float>& limits, std::size_t size) {
  if (limits.size() == 1 && !(limits[0] > 0)) throw Error("observation_limit must be positive");
  if (limits.size() == 1) limits.resize(size, float{limits[0]});
  if (!limits.empty() && limits.size() != size) {
    throw Error(join("observation_limit has ", limits.size(), " elements, but the policy has ",
                     size, " observations"));
  }
  for (const float limit : limits) {
    if (limit <= 0) throw Error("observation_limit must be positive");
  }
}

void fill_out_extras(Extras& extras, const Contract& contract) {
  for (auto& [name, numbers] : extras) {
    if (!contract.extras.count(name))
      throw Error("safe_extras: the policy has no extra " + quote(name));
    if (numbers.size() == 1) fill_out(numbers, "safe_extras", contract.action_size);
    const bool fits = numbers.empty() || numbers.size() == contract.action_size;
    if (!fits || std::any_of(numbers.begin(), numbers.end(), [](float x) { return std::isinf(x); }))
      throw Error(join("safe_extras: ", quote(name), " must be 1 or ", contract.action_size,
                       " finite numbers"));
  }
}

/// A second and ten periods at least, and so long that what may be held is never most of it.
std::uint32_t calls_in_window(const Interface& interface) {
  const double second = interface.period ? interface.calls_in(1) : 0;
  const double calls = std::max({second, 10.0 * interface.ratio, 2.0 * interface.hold_calls + 2});
  return calls <= longest_window ? static_cast<std::uint32_t>(calls) : 0;
}

}  // namespace

Interface::Interface(const Contract& first, RunnerOptions given)
    : options(std::move(given)),
      observation_size(first.observation_size),
      action_size(first.action_size),
      has_bounds(!options.action_low.empty() || !options.action_high.empty()),
      has_one_limit(options.observation_limit.size() == 1),
      period(first.period),
      record_state_size(std::max(first.state_size, options.record_state_size)) {
  if (options.max_age && !(*options.max_age >= 0)) throw Error("max_age must not be negative");
  if (options.max_tilt && !(*options.max_tilt > 0))
    throw Error("max_tilt must be positive. Infinity turns it off");
  fill_out_limits(options.observation_limit, observation_size);
  fill_out_extras(options.safe_extras, first);
  if (record_state_size > limits::computed_elements) throw Error("record_state_size is too large");
  if (options.action_low.empty()) options.action_low = {-infinity};
  if (options.action_high.empty()) options.action_high = {infinity};
  fill_out(options.action_low, "action_low", action_size);
  fill_out(options.action_high, "action_high", action_size);
  fill_out(options.safe_action, "safe_action", action_size);
  fill_out(options.max_change, "max_change", action_size);
  for (const float change : options.max_change) {
    if (change <= 0) throw Error("max_change must be positive. Infinity leaves an action free");
  }
  if (options.control_period) ratio = whole_ratio(period, *options.control_period);
  const std::optional<double> step = options.control_period ? options.control_period : period;
  expect_time("blend_time", options.blend_time, step);
  expect_time("safe_time", options.safe_time.value_or(0), step);
  if (options.frozen_after.all) expect_frozen_time(*options.frozen_after.all, step);
  for (const auto& entry : options.frozen_after.by_term) expect_frozen_time(entry.second, step);
  blend_calls = calls_in(options.blend_time);
  hold_calls = options.hold_steps.value_or(3 * ratio);
  window_calls = calls_in_window(*this);

  options.observation_names = with_terms_spelt_out(options.observation_names, first);
  if (options.observation_names.empty()) options.observation_names = first.observation_names;
  if (options.action_names.empty()) options.action_names = first.action_names;
  for (const auto& entry : first.extras) extra_names.push_back(entry.first);
}

std::uint32_t Interface::calls_in(double seconds) const {
  const double step = options.control_period.value_or(period.value_or(usual_period));
  return static_cast<std::uint32_t>(std::min(std::ceil(seconds / step * (1 - 1e-9)), 1e9));
}

Term find_term(const Contract& contract, const Interface& interface, std::string_view name) {
  const Names& callers = interface.options.observation_names;
  for (const Term& term : contract.observation_terms) {
    if (callers.empty() && term.name == name) return term;
  }
  Names wanted = with_terms_spelt_out({std::string(name)}, contract);
  std::sort(wanted.begin(), wanted.end());
  std::vector<std::size_t> places;
  for (std::size_t i = 0; i < callers.size(); ++i) {
    if (std::binary_search(wanted.begin(), wanted.end(), callers[i])) places.push_back(i);
  }
  if (places.empty()) throw Error("the policy has no term or observation " + quote(name));
  if (places.back() - places.front() >= places.size()) {
    throw Error("in observation_names, the elements of " + quote(name) + " are not side by side");
  }
  Term term;
  term.offset = places.front();
  term.size = places.size();
  return term;
}

}  // namespace td3::detail
