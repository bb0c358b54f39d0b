#include "guard/rules.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <limits>
#include <numeric>
#include <unordered_map>

#include "floats.hpp"
#include "runtime/probe.hpp"
#include "td3/error.hpp"
#include "text.hpp"

namespace td3::detail {
namespace {

using Names = std::vector<std::string>;
constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float largest = std::numeric_limits<float>::max();

constexpr double default_safe_time = 0.5;
// A legged policy's.
constexpr double default_max_tilt = 1.0, default_frozen_after = 0.1;
constexpr float two_turns = 12.5f, half_a_turn = 3.1416f;
// Motion that a gyroscope cannot miss, and that is far above an encoder's noise. In rad and rad/s.
constexpr float least_travel = 0.05f, least_speed_change = 1;

/// What no sensor of a legged robot reads. A gyroscope's range ends at about 35 rad/s.
float legged_limit(TermKind kind) {
  switch (kind) {
    case TermKind::joint_position: return two_turns;
    case TermKind::joint_velocity: return 200;
    case TermKind::angular_velocity:
    case TermKind::linear_velocity: return 50;
    default: return largest;
  }
}

Order bind(const char* kind, const Names& callers, const Names& policys) {
  if (callers == policys) return {};
  if (callers.empty() || policys.empty()) {
    throw Error(join("the policy's ", kind, "s have ",
                     policys.empty()
                         ? "no names, unlike the runner's. Give it some with `td3 import --spec`"
                         : "names, unlike the runner's"));
  }
  std::unordered_map<std::string_view, std::uint32_t> places;
  for (const std::string& name : policys) places.emplace(name, std::uint32_t(places.size()));
  std::vector<bool> bound(policys.size());
  Order order;
  std::string unknown;
  for (const std::string& name : callers) {
    const auto found = places.find(name);
    if (found == places.end()) {
      if (unknown.empty()) unknown = join("the policy has no ", kind, ' ', quote(name));
      continue;
    }
    if (bound[found->second]) throw Error(join("the ", kind, ' ', quote(name), " is given twice"));
    bound[order.emplace_back(found->second)] = true;
  }
  const auto left = std::size_t(std::find(bound.begin(), bound.end(), false) - bound.begin());
  if (left < bound.size()) {
    unknown += join(unknown.empty() ? "" : ", and ", "the policy's ", kind, ' ',
                    quote(policys[left]), " is missing from the names");
  }
  if (!unknown.empty()) throw Error(unknown);
  return order;
}

/// What follows the term's name in an element's, such as "knee" of "joint_pos.knee".
std::string_view element_name(const Contract& contract, const Term& term, std::size_t i) {
  if (contract.observation_names.empty()) return {};
  const std::string_view name = contract.observation_names[term.offset + i];
  return name.rfind(term.name + '.', 0) == 0 ? name.substr(term.name.size() + 1) : name;
}

/// Builds one policy's rules.
class Resolver {
 public:
  Resolver(const Contract& contract, const Interface& interface, Rules& rules)
      : contract_(contract),
        interface_(interface),
        options_(interface.options),
        rules_(rules),
        is_legged_(contract.is_legged()),
        places_(contract.observation_size) {
    const Order& order = rules.observation_order;
    std::iota(places_.begin(), places_.end(), 0u);
    for (std::uint32_t i = 0; i < order.size(); ++i) places_[order[i]] = i;
  }

  void actions() {
    const std::optional<double> time =
        options_.safe_time ? options_.safe_time : contract_.safe_time;
    const std::uint32_t calls = interface_.calls_in(time.value_or(default_safe_time));
    rules_.rise_calls = std::max(interface_.blend_calls,
                                 calls > 1 ? calls : interface_.calls_in(default_safe_time));
    for (std::size_t i = 0; i < contract_.action_size; ++i) {
      const ActionKind kind = rules_.kinds.emplace_back(contract_.action_kinds[own(i)]);
      bounds(i);
      const bool is_position = kind == ActionKind::joint_position;
      rules_.safe_calls.push_back(is_position || (time && kind == ActionKind::unknown) ? calls : 0);
    }
  }

  void extras() {
    for (const std::string& name : interface_.extra_names) {
      const auto found = contract_.extras.find(name);
      if (found == contract_.extras.end()) throw Error("the policy lacks the extra " + quote(name));
      const auto stated = contract_.safe_extras.find(name), given = options_.safe_extras.find(name);
      for (std::size_t i = 0; i < contract_.action_size; ++i) {
        const float running = rules_.extras.emplace_back(found->second[own(i)]);
        std::optional<float> safe;
        if (given != options_.safe_extras.end() && given->second.empty()) {
          // It keeps its value.
        } else if (given != options_.safe_extras.end() && !std::isnan(given->second[i])) {
          safe = given->second[i];
        } else if (stated != contract_.safe_extras.end()) {
          safe = stated->second[own(i)];
        } else if (is_legged_ && gain_named(name) == Gain::stiffness &&
                   rules_.kinds[i] != ActionKind::gripper) {
          safe = 0;
        }
        rules_.safe_extras.push_back(safe.value_or(running));
        rules_.keeps_extra.push_back(!safe);
      }
    }
  }

  /// By name. By place only where a term has no names that could say otherwise.
  void pose() {
    std::unordered_map<std::string_view, std::uint32_t> by_name;
    const Term* unnamed = nullptr;
    const auto& kinds = contract_.action_kinds;
    const auto joints =
        std::size_t(std::count(kinds.begin(), kinds.end(), ActionKind::joint_position));
    for (const Term& term : contract_.observation_terms) {
      if (term.kind != TermKind::joint_position) continue;
      for (std::size_t i = 0; i < term.size; ++i)
        by_name.emplace(element_name(contract_, term, i), places_[term.offset + i]);
      const std::string_view first = element_name(contract_, term, 0);
      const bool has_names = !(first.empty() || first == "0" || first == term.name);
      if (!unnamed && !has_names && (term.size == kinds.size() || term.size == joints))
        unnamed = &term;
    }
    std::vector<std::int32_t> elements;
    for (std::size_t i = 0, joint = 0; i < kinds.size(); ++i) {
      std::int32_t& element = elements.emplace_back(-1);
      const bool is_joint = kinds[i] == ActionKind::joint_position;
      if (!is_joint && kinds[i] != ActionKind::gripper) continue;
      const Names& names = contract_.action_names;
      if (const auto found = names.empty() ? by_name.end() : by_name.find(names[i]);
          found != by_name.end()) {
        element = std::int32_t(found->second);
      } else if (unnamed && is_joint) {
        element = std::int32_t(places_[unnamed->offset + (unnamed->size == joints ? joint : i)]);
      }
      joint += is_joint;
    }
    const float furthest = is_legged_ ? two_turns / 2 : two_turns;
    for (std::size_t i = 0; i < kinds.size(); ++i) {
      rules_.pose_elements.push_back(elements[own(i)]);
      const float low = rules_.low[i], high = rules_.high[i], safe = rules_.safe[i];
      rules_.pose_low.push_back(low > -infinity ? low - half_a_turn : safe - furthest);
      rules_.pose_high.push_back(high < infinity ? high + half_a_turn : safe + furthest);
    }
  }

  void limits() {
    std::vector<float> magnitudes(places_.size(), largest), low(places_.size()), high(low);
    for (const Term& term : contract_.observation_terms)
      std::fill_n(&magnitudes[term.offset], term.size,
                  is_legged_ ? legged_limit(term.kind) : largest);
    bool has_any = false, has_space = false;
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const std::uint32_t at = places_[i];
      const float given = options_.observation_limit.empty() ? NAN : options_.observation_limit[at];
      const float from = contract_.observation_limit_low[i],
                  to = contract_.observation_limit_high[i];
      const bool is_stated = from != -infinity || to != infinity;
      const float usual = is_stated ? largest : magnitudes[i];
      // One number cannot suit both joint positions and speeds, so it only tightens.
      const float ceiling = interface_.has_one_limit && given < infinity ? usual : largest;
      const float most = std::isnan(given) ? usual : std::min(given, ceiling);
      low[at] = std::max(from, -most);
      high[at] = std::min(to, most);
      if (options_.limit_to_space) {
        const float floor = contract_.observation_space_low[i],
                    top = contract_.observation_space_high[i];
        low[at] = std::max(low[at], floor);
        high[at] = std::min(high[at], top);
        has_space |= floor != -infinity || top != infinity;
      }
      has_any |= low[at] > -largest || high[at] < largest;
    }
    if (options_.limit_to_space && !has_space) {
      throw Error(
          "limit_to_space needs a policy that states its observation space, and this one does not. "
          "Give observation_limit instead");
    }
    if (!has_any) return;
    rules_.limit_low = std::move(low);
    rules_.limit_high = std::move(high);
  }

  void tilts() {
    bool has_gravity = false;
    for (const Term& term : contract_.observation_terms) {
      if (term.kind != TermKind::gravity) continue;
      has_gravity = true;
      const double stated = term.max_tilt.value_or(is_legged_ ? default_max_tilt : HUGE_VAL);
      const double radians = options_.max_tilt.value_or(stated);
      Elements places = elements(term);
      if (term.quaternion == Quaternion::wxyz)
        std::rotate(places.begin(), places.begin() + 1, places.end());
      if (radians < M_PI) rules_.tilts.push_back({places, radians, float(std::cos(radians))});
    }
    if (!has_gravity && options_.max_tilt && *options_.max_tilt < M_PI) {
      throw Error(
          "max_tilt needs a term of the kind gravity, and the policy has none. Give it one with "
          "`td3 import --spec`");
    }
  }

  void frozen() {
    const TermTimes& given = options_.frozen_after;
    const auto& terms = contract_.observation_terms;
    for (const auto& entry : given.by_term) {
      if (std::none_of(terms.begin(), terms.end(), [&](auto& t) { return t.name == entry.first; }))
        throw Error("frozen_after: the policy has no term " + quote(entry.first));
    }
    joints(TermKind::joint_position, least_travel);
    if (rules_.joints.empty()) joints(TermKind::joint_velocity, least_speed_change);  // noisier
    for (const Term& term : terms) {
      if (const auto named = given.by_term.find(term.name); named != given.by_term.end()) {
        watch(elements(term), named->second, false);
      } else if (term.frozen_after) {
        watch(elements(term), given.all.value_or(*term.frozen_after), false);
      } else if (is_legged_ && term.kind == TermKind::angular_velocity && !rules_.joints.empty()) {
        watch(elements(term), given.all.value_or(default_frozen_after), true);
      }
    }
    if (given.all) watch(places_, *given.all, false);
  }

  /// No leg turns twice, whether or not the policy has bounds.
  void targets() {
    for (std::size_t i = 0; is_legged_ && options_.runaway_check && i < contract_.action_size;
         ++i) {
      const bool is_joint = contract_.action_kinds[i] == ActionKind::joint_position;
      const float safe = contract_.safe_action[i];
      const bool has_low = contract_.action_low[i] > -infinity,
                 has_high = contract_.action_high[i] < infinity;
      rules_.target_low.push_back(is_joint && !has_low ? safe - two_turns : -largest);
      rules_.target_high.push_back(is_joint && !has_high ? safe + two_turns : largest);
    }
  }

  void runaway() {
    const auto& saturates = contract_.action_saturates;
    if (!options_.runaway_check || !contract_.state_size || contract_.check_actions.empty() ||
        contract_.memory_kind == MemoryKind::history ||
        std::find(saturates.begin(), saturates.end(), false) == saturates.end()) {
      return;
    }
    RunawayRule& rule = rules_.runaway.emplace();
    const OrdinaryObservation ordinary(contract_);
    rule.centre = ordinary.centre;
    rule.spread = ordinary.spread;
    rule.is_unstable = contract_.memory_kind == MemoryKind::unstable;
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const float low = contract_.observation_low[i], high = contract_.observation_high[i];
      const bool is_stated = low > -infinity || high < infinity;
      rule.range_low.push_back(is_stated ? std::max(low, -largest) : largest);
      rule.range_high.push_back(is_stated ? std::min(high, largest) : -largest);
    }
    double reach = 0;
    for (std::size_t i = 0; i < contract_.check_actions.size(); ++i) {
      const double safe = contract_.safe_action[i % contract_.action_size];
      reach = std::max(reach, std::abs(contract_.check_actions[i] - safe));
    }
    for (const bool is_tanh : saturates)
      rule.reach.push_back(is_tanh ? infinity : float(std::min<double>(reach, largest)));
  }

 private:
  std::size_t own(std::size_t action) const {
    return rules_.action_order.empty() ? action : rules_.action_order[action];
  }

  Elements elements(const Term& term) const {
    return {places_.data() + term.offset, places_.data() + term.offset + term.size};
  }

  void joints(TermKind kind, float threshold) {
    for (const Term& term : contract_.observation_terms) {
      if (term.kind != kind) continue;
      for (const std::uint32_t element : elements(term))
        rules_.joints.push_back({element, threshold});
    }
  }

  void watch(Elements watched, double seconds, bool needs_motion) {
    if (seconds == HUGE_VAL) return;
    rules_.frozen.push_back({std::move(watched), interface_.calls_in(seconds), needs_motion});
  }

  void bounds(std::size_t i) {
    const float own_low = contract_.action_low[own(i)], own_high = contract_.action_high[own(i)];
    const float low = rules_.low.emplace_back(std::max(own_low, options_.action_low[i]));
    const float high = rules_.high.emplace_back(std::min(own_high, options_.action_high[i]));
    const Names& names = options_.action_names;
    const std::string which = names.empty() ? join(i) : quote(names[i]);
    if (low > high || low == infinity || high == -infinity) {
      throw Error(join("action_low and action_high leave action ", which,
                       " no room within the policy's ", own_low, " to ", own_high));
    }
    const bool is_given = !options_.safe_action.empty();
    const float safe = rules_.safe.emplace_back(
        is_given ? options_.safe_action[i] : std::clamp(contract_.safe_action[own(i)], low, high));
    if (first_non_finite(&safe, 1) >= 0 || safe < low || safe > high) {
      throw Error(join("safe_action[", i, "] is ", safe, ", but must be finite and from ", low,
                       " to ", high));
    }
    if (rules_.kinds[i] == ActionKind::delta && safe != 0) {
      throw Error(
          join("action ", which,
               " is a delta, so its safe action must be 0, and its bounds must allow that"));
    }
  }

  const Contract& contract_;
  const Interface& interface_;
  const RunnerOptions& options_;
  Rules& rules_;
  const bool is_legged_;
  /// For each of the policy's observations, the caller's.
  Elements places_;
};

}  // namespace

Gain gain_named(std::string_view name) {
  std::string word;
  for (const char each : name) {
    const auto letter = static_cast<unsigned char>(each);
    if (letter != '_' && letter != '-' && letter != ' ') word += char(std::tolower(letter));
  }
  for (const std::string_view prefix : {"default", "joint", "motor", "dof"}) {
    if (word.rfind(prefix, 0) == 0) word.erase(0, prefix.size());
  }
  const auto is_any = [&](std::initializer_list<std::string_view> words) {
    return std::find(words.begin(), words.end(), word) != words.end();
  };
  if (is_any({"stiffness", "kp", "kps", "pgain", "pgains"})) return Gain::stiffness;
  return is_any({"damping", "kd", "kds", "dgain", "dgains"}) ? Gain::damping : Gain::none;
}

Rules::Rules(const Contract& contract, const Interface& interface)
    : observation_order(
          bind("observation", interface.options.observation_names, contract.observation_names)),
      action_order(bind("action", interface.options.action_names, contract.action_names)) {
  Resolver resolve(contract, interface, *this);
  resolve.actions();
  resolve.extras();
  resolve.pose();
  resolve.limits();
  resolve.tilts();
  resolve.frozen();
  resolve.targets();
  resolve.runaway();
}

}  // namespace td3::detail
