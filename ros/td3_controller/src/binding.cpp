#include "binding.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "names.hpp"
#include "td3/error.hpp"

namespace td3_controller {
namespace {

using td3::ActionKind;
using td3::TermKind;
using Names = std::vector<std::string>;

std::string quote(const std::string& name) { return '\'' + name + '\''; }

bool contains(const Names& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

/// It goes on after a problem, so that all are named at once.
class Binder {
 public:
  Binder(const td3::Contract& contract, const Settings& settings)
      : contract_(contract), settings_(settings) {}

  Binding bind() {
    bind_terms();
    find_gains();
    bind_actions();
    if (problems_.empty()) return std::move(binding_);
    std::string message = "the policy cannot be bound to the robot:";
    for (const std::string& problem : problems_) message += "\n- " + problem;
    throw td3::Error(message);
  }

 private:
  void refuse(const std::string& problem) {
    if (!contains(problems_, problem)) problems_.push_back(problem);
  }

  std::size_t state(const std::string& name) {
    Names& states = binding_.states;
    if (!contains(states, name)) states.push_back(name);
    return std::size_t(std::find(states.begin(), states.end(), name) - states.begin());
  }

  std::size_t command(const std::string& name) {
    if (contains(binding_.commands, name)) refuse("Several commands go to " + quote(name));
    binding_.commands.push_back(name);
    return binding_.commands.size() - 1;
  }

  /// The robot's name for one of the policy's joints.
  std::string find_joint(const std::string& name) {
    if (settings_.joints.empty() || contains(settings_.joints, name)) return name;
    Names found;
    for (const std::string& joint : settings_.joints) {
      if (plain_name(joint) == plain_name(name)) found.push_back(joint);
    }
    if (found.size() == 1) return found[0];
    refuse((found.empty() ? "None of `joints` fits " : "Several of `joints` fit ") + quote(name));
    return name;
  }

  Names joint_interfaces(const td3::Term& term, const char* interface) {
    const std::string prefix = term.name + '.';
    Names names;
    for (std::size_t i = 0; i < term.size; ++i) {
      const Names& elements = contract_.observation_names;
      std::string name = elements.empty() ? term.name : elements[term.offset + i];
      if (name.rfind(prefix, 0) == 0) name.erase(0, prefix.size());
      const bool is_number = name.find_first_not_of("0123456789") == std::string::npos;
      if ((is_number || name == term.name) && !contains(settings_.joints, name)) {
        refuse("The term " + quote(term.name) +
               " does not name its joints. Give it `names` in the spec, or set `terms." +
               term.name + '`');
        return {};
      }
      names.push_back(find_joint(name) + interface);
    }
    return names;
  }

  Names imu_interfaces(const td3::Term& term, const char* quantity, const std::string& axes) {
    if (settings_.imu.empty())
      refuse("The term " + quote(term.name) + " needs `imu`, the name of the IMU sensor");
    Names names;
    for (const char axis : axes) names.push_back(settings_.imu + quantity + axis);
    return names;
  }

  /// Empty after a problem.
  Names interfaces_of(const td3::Term& term) {
    switch (term.kind) {
      case TermKind::joint_position: return joint_interfaces(term, "/position");
      case TermKind::joint_velocity: return joint_interfaces(term, "/velocity");
      case TermKind::angular_velocity: return imu_interfaces(term, "/angular_velocity.", "xyz");
      case TermKind::gravity: return imu_interfaces(term, "/orientation.", "xyzw");
      default:
        refuse("Nothing gives the term " + quote(term.name) +
               ". List its state interfaces in `terms." + term.name + '`');
        return {};
    }
  }

  void bind_term(const td3::Term& term) {
    Source& source = binding_.sources.emplace_back();
    source.term = term;
    const auto given = settings_.terms.find(term.name);
    const bool is_given = given != settings_.terms.end();
    if (term.kind == TermKind::velocity_command && !is_given) {
      source.kind = Source::Kind::cmd_vel;
      if (term.size != 3) refuse("cmd_vel has 3 elements, unlike the term " + quote(term.name));
      return;
    }
    if (term.kind == TermKind::gravity) source.kind = Source::Kind::orientation;
    const Names names = is_given ? given->second : interfaces_of(term);
    const std::size_t size = term.kind == TermKind::gravity ? 4 : term.size;
    if (names.size() != size && (is_given || !names.empty())) {
      refuse("The term " + quote(term.name) + " needs " + std::to_string(size) +
             " state interfaces in `terms." + term.name + "`, not " + std::to_string(names.size()));
    }
    for (const std::string& name : names) source.states.push_back(state(name));
  }

  void bind_terms() {
    std::vector<td3::Term> terms = contract_.observation_terms;
    if (terms.empty()) terms.push_back({"observation", 0, contract_.observation_size});
    Names known;
    for (const td3::Term& term : terms) {
      bind_term(term);
      known.push_back(term.name);
    }
    for (const auto& entry : settings_.terms) {
      if (!contains(known, entry.first)) refuse("The policy has no term " + quote(entry.first));
    }
  }

  std::string find_extra(bool (*is_gain)(const std::string&)) {
    std::string found;
    for (const auto& entry : contract_.extras) {
      if (!is_gain(entry.first)) continue;
      if (!found.empty())
        refuse("The extras " + quote(found) + " and " + quote(entry.first) + " are the same gain");
      found = entry.first;
    }
    return found;
  }

  void find_gains() {
    binding_.stiffness = find_extra(is_stiffness);
    binding_.damping = find_extra(is_damping);
    const std::string& gains = settings_.gains;
    if (binding_.stiffness.empty() && binding_.damping.empty()) {
      if (!gains.empty() && gains != "ignore")
        refuse("`gains` is " + quote(gains) + ", but the policy has no stiffness or damping");
    } else if (!contains({"interfaces", "effort", "ignore"}, gains)) {
      refuse("The policy has gains. Set `gains` to 'interfaces', 'effort' or 'ignore'");
    }
  }

  ActionKind kind_of(std::size_t action) {
    const ActionKind kind = contract_.action_kinds[action];
    if (kind == ActionKind::gripper && !settings_.gripper_is_position) {
      refuse("The gripper " + quote(contract_.action_names[action]) +
             " has no unit. If it is its joint's position, set `gripper_is_position`");
    }
    if (kind != ActionKind::unknown) return kind;
    const std::string& interface = settings_.command_interface;
    if (interface == "velocity") return ActionKind::joint_velocity;
    if (interface == "effort") return ActionKind::joint_torque;
    if (interface != "position") {
      refuse("The action " + quote(contract_.action_names[action]) +
             " has no kind. Give it one in the spec, or set `command_interface` to 'position', "
             "'velocity' or 'effort'");
    }
    return ActionKind::joint_position;
  }

  /// For a gripper or a wheel, a 0 only fills up the other joints' list.
  bool has_gains(ActionKind kind, std::size_t action) const {
    const auto has = [&](const td3::Extras& extras, const std::string& name) {
      return extras.count(name) && extras.at(name)[action] != 0;
    };
    switch (kind) {
      case ActionKind::gripper: return has(contract_.extras, binding_.stiffness);
      case ActionKind::joint_velocity: return has(contract_.extras, binding_.damping);
      case ActionKind::joint_torque:
        return has(contract_.extras, binding_.damping) ||
               has(contract_.safe_extras, binding_.damping);
      default: return !binding_.stiffness.empty() || !binding_.damping.empty();
    }
  }

  double max_effort(std::size_t action) {
    const std::vector<double>& all = settings_.max_effort;
    if (all.size() == 1 || all.size() == contract_.action_size) {
      const double most = all[all.size() == 1 ? 0 : action];
      if (most > 0 && std::isfinite(most)) return most;
    }
    refuse("`gains: effort` needs `max_effort`: one positive number, or one for each action");
    return 0;
  }

  /// Without them, a sum of deltas would wind up at a joint's end stop.
  std::vector<double> position_limits(const std::string& joint) {
    if (const auto found = settings_.position_limits.find(joint);
        found != settings_.position_limits.end()) {
      const std::vector<double>& limits = found->second;
      if (limits.size() == 2 && limits[0] < limits[1]) return limits;
    }
    refuse("A delta moves " + quote(joint) + ". Set `position_limits." + joint +
           "` to [low, high]");
    return {0, 0};
  }

  Drive bind_action(std::size_t action, const std::string& joint) {
    Drive drive;
    drive.kind = kind_of(action);
    drive.low = contract_.action_low[action];
    drive.high = contract_.action_high[action];
    if (drive.kind == ActionKind::delta) {
      const std::vector<double> limits = position_limits(joint);
      drive.low = limits[0];
      drive.high = limits[1];
    }
    if (drive.is_position()) drive.position = state(joint + "/position");

    const std::string gains = has_gains(drive.kind, action) ? settings_.gains : "ignore";
    if (gains == "effort") {
      if (binding_.damping.empty() || (drive.is_position() && binding_.stiffness.empty()))
        refuse("`gains: effort` needs a policy with both a stiffness and a damping");
      drive.max_effort = max_effort(action);
      drive.velocity = state(joint + "/velocity");
    }
    const bool is_effort = drive.max_effort || drive.kind == ActionKind::joint_torque;
    const char* interface = is_effort ? "/effort" : drive.is_position() ? "/position" : "/velocity";
    drive.command = command(joint + interface);
    if (gains == "interfaces" && !binding_.stiffness.empty())
      drive.stiffness = command(joint + '/' + settings_.stiffness_interface);
    if (gains == "interfaces" && !binding_.damping.empty())
      drive.damping = command(joint + '/' + settings_.damping_interface);
    return drive;
  }

  void bind_actions() {
    if (contract_.action_names.empty())
      return refuse("The actions have no names. In the spec, give their joints as `names`");
    Names driven, by_deltas;
    for (std::size_t i = 0; i < contract_.action_size; ++i) {
      const std::string joint = find_joint(contract_.action_names[i]);
      if (contains(driven, joint)) refuse("Several actions drive the joint " + quote(joint));
      driven.push_back(joint);
      if (contract_.action_kinds[i] == ActionKind::delta) by_deltas.push_back(joint);
      binding_.drives.push_back(bind_action(i, joint));
    }
    for (const auto& entry : settings_.position_limits) {
      if (!contains(by_deltas, entry.first))
        refuse("`position_limits` are only for deltas, and none moves " + quote(entry.first));
    }
    const auto& kinds = contract_.action_kinds;
    if (!settings_.command_interface.empty() &&
        std::find(kinds.begin(), kinds.end(), ActionKind::unknown) == kinds.end()) {
      refuse("`command_interface` is only for actions without a kind, and the policy has none");
    }
    if (!settings_.max_effort.empty() && settings_.gains != "effort")
      refuse("`max_effort` limits only what `gains: effort` computes");
  }

  const td3::Contract& contract_;
  const Settings& settings_;
  Binding binding_;
  Names problems_;
};

}  // namespace

Binding bind_interfaces(const td3::Contract& contract, const Settings& settings) {
  return Binder(contract, settings).bind();
}

}  // namespace td3_controller
