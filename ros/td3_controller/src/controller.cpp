// The ros2_control plugin. It only carries parameters, interfaces and messages to and from
// ControlLoop, which is tested without ROS.
#include <chrono>
#include <cmath>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "control_loop.hpp"
#include "controller_interface/controller_interface.hpp"
#include "diagnostic_msgs/msg/diagnostic_array.hpp"
#include "geometry_msgs/msg/twist.hpp"
#include "geometry_msgs/msg/twist_stamped.hpp"
#include "pluginlib/class_list_macros.hpp"
#include "std_srvs/srv/trigger.hpp"

namespace td3_controller {
namespace {

using controller_interface::InterfaceConfiguration;
using diagnostic_msgs::msg::DiagnosticArray;
using diagnostic_msgs::msg::DiagnosticStatus;
using geometry_msgs::msg::Twist;
using geometry_msgs::msg::TwistStamped;
using rclcpp_lifecycle::State;
using std_srvs::srv::Trigger;

constexpr std::chrono::milliseconds diagnostics_period(100);

DiagnosticStatus diagnose(const Report& report) {
  const td3::Status status = report.status;
  DiagnosticStatus result;
  result.level = DiagnosticStatus::OK;
  result.message = report.is_active ? "running" : "inactive";
  if (report.is_active && !status.ok()) {
    result.level = status.latched ? DiagnosticStatus::ERROR : DiagnosticStatus::WARN;
    result.message = status.latched ? "latched: " : "holding: ";
    result.message += td3::to_string(status.fault);
    if (report.interface) result.message += " at " + *report.interface;
  }
  const auto add = [&](const char* key, auto value) {
    auto& entry = result.values.emplace_back();
    entry.key = key;
    entry.value = std::to_string(value);
  };
  add("steps", report.counters.steps);
  add("faults", report.counters.faults);
  add("latches", report.counters.latches);
  add("action_clipped", report.counters.action_clipped);
  add("change_limited", report.counters.change_limited);
  add("observation_out_of_range", report.counters.observation_out_of_range);
  add("cmd_vel_stale", report.is_cmd_vel_stale);
  return result;
}

template <class Loans>
void expect_interfaces(const Loans& loans, const std::vector<std::string>& names) {
  if (loans.size() != names.size()) throw td3::Error("the interfaces are not those asked for");
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (loans[i].get_name() != names[i])
      throw td3::Error("'" + loans[i].get_name() + "' came in place of '" + names[i] + "'");
    if (loans[i].get_data_type() != hardware_interface::HandleDataType::DOUBLE)
      throw td3::Error("the data type of '" + names[i] + "' is not double");
  }
}

}  // namespace

class PolicyController : public controller_interface::ControllerInterface {
 public:
  CallbackReturn on_init() override { return CallbackReturn::SUCCESS; }

  CallbackReturn on_configure(const State&) override try {
    if (is_async()) throw td3::Error("is_async skips updates, and the guard tells time by them");
    const auto path = auto_declare<std::string>("policy", "");
    if (path.empty()) throw td3::Error("set `policy` to the path of a policy file");
    const Settings settings = read_settings();
    loop_ =
        std::make_shared<ControlLoop>(td3::Policy::load(path), settings, 1.0 / get_update_rate());
    if (settings.gains == "ignore")
      RCLCPP_WARN(get_node()->get_logger(), "The motors keep their own gains, also at a latch");
    if (loop_->uses_cmd_vel()) subscribe();
    offer_services();
    publish_diagnostics();
    return CallbackReturn::SUCCESS;
  } catch (const std::exception& error) {
    release();
    return fail(error);
  }

  InterfaceConfiguration state_interface_configuration() const override {
    return loop_ ? InterfaceConfiguration{individual, loop_->binding().states}
                 : InterfaceConfiguration{individual, {}};
  }

  InterfaceConfiguration command_interface_configuration() const override {
    return loop_ ? InterfaceConfiguration{individual, loop_->binding().commands}
                 : InterfaceConfiguration{individual, {}};
  }

  CallbackReturn on_activate(const State&) override try {
    expect_interfaces(state_interfaces_, loop_->binding().states);
    expect_interfaces(command_interfaces_, loop_->binding().commands);
    read_states();
    loop_->activate();
    is_active_ = true;
    write_commands();
    return CallbackReturn::SUCCESS;
  } catch (const std::exception& error) {
    return fail(error);
  }

  controller_interface::return_type update(const rclcpp::Time&,
                                           const rclcpp::Duration& period) override {
    read_states();
    loop_->update(period.seconds());
    write_commands();
    // Also on a fault: an error would deactivate the controller on its way to the safe action.
    return controller_interface::return_type::OK;
  }

  CallbackReturn on_deactivate(const State&) override {
    stop();
    return CallbackReturn::SUCCESS;
  }

  CallbackReturn on_cleanup(const State&) override { return release(); }
  CallbackReturn on_shutdown(const State&) override { return release(); }
  CallbackReturn on_error(const State&) override { return release(); }

 private:
  static constexpr auto individual = controller_interface::interface_configuration_type::INDIVIDUAL;

  CallbackReturn fail(const std::exception& error) {
    RCLCPP_ERROR(get_node()->get_logger(), "%s", error.what());
    return CallbackReturn::FAILURE;
  }

  Settings read_settings() {
    const auto read = [this](const std::string& name, auto& value) {
      value = auto_declare<std::decay_t<decltype(value)>>(name, value);
    };
    Settings settings;
    read("joints", settings.joints);
    read("imu", settings.imu);
    read("cmd_vel_timeout", settings.cmd_vel_timeout);
    read("command_interface", settings.command_interface);
    read("gripper_is_position", settings.gripper_is_position);
    read("gains", settings.gains);
    read("stiffness_interface", settings.stiffness_interface);
    read("damping_interface", settings.damping_interface);
    read("max_effort", settings.max_effort);
    read("max_change", settings.max_change);
    read("blend_time", settings.blend_time);
    read("max_tilt", settings.max_tilt);
    for (const auto& entry :
         get_node()->get_node_parameters_interface()->get_parameter_overrides()) {
      const std::string& name = entry.first;
      const std::string key = name.substr(name.find('.') + 1);
      if (name == "terms." + key) read(name, settings.terms[key]);
      if (name == "position_limits." + key) read(name, settings.position_limits[key]);
    }
    return settings;
  }

  // Each callback owns the loop, since it may still be running during a cleanup.

  void subscribe() {
    const auto topic = auto_declare<std::string>("cmd_vel_topic", "cmd_vel");
    const auto qos = rclcpp::QoS(1).best_effort();
    const auto set = [loop = loop_](const Twist& twist, double age) {
      loop->set_cmd_vel({twist.linear.x, twist.linear.y, twist.angular.z}, age);
    };
    if (!auto_declare<bool>("cmd_vel_stamped", false)) {
      cmd_vel_ = get_node()->create_subscription<Twist>(
          topic, qos, [set](const Twist& twist) { set(twist, 0); });
      return;
    }
    cmd_vel_ = get_node()->create_subscription<TwistStamped>(
        topic, qos, [set, clock = get_node()->get_clock()](const TwistStamped& message) {
          const double stamp = message.header.stamp.sec + 1e-9 * message.header.stamp.nanosec;
          set(message.twist, stamp == 0 ? 0 : clock->now().seconds() - stamp);
        });
  }

  void offer_services() {
    const auto offer = [this](const char* name, const char* success, void (ControlLoop::*ask)()) {
      return get_node()->create_service<Trigger>(
          name, [loop = loop_, success, ask](Trigger::Request::SharedPtr,
                                             Trigger::Response::SharedPtr response) {
            try {
              ((*loop).*ask)();
              response->success = true;
              response->message = success;
            } catch (const td3::Error& error) {
              response->success = false;
              response->message = error.what();
            }
          });
    };
    trip_ = offer("~/trip", "the next update latches", &ControlLoop::trip);
    reset_ = offer("~/reset", "the next update resets", &ControlLoop::request_reset);
  }

  void publish_diagnostics() {
    const auto node = get_node();
    // Not a lifecycle publisher, which would be silent while the controller is inactive.
    const auto publisher = rclcpp::create_publisher<DiagnosticArray>(*node, "/diagnostics", 10);
    timer_ = node->create_wall_timer(
        diagnostics_period,
        [loop = loop_, publisher, clock = node->get_clock(), name = std::string(node->get_name())] {
          DiagnosticArray message;
          message.header.stamp = clock->now();
          message.status.emplace_back(diagnose(loop->report())).name = name;
          publisher->publish(message);
        });
  }

  void read_states() {
    const td3::Span<double> states = loop_->states();
    for (std::size_t i = 0; i < states.size(); ++i)
      states[i] = state_interfaces_[i].get_optional().value_or(NAN);
  }

  bool write_commands() {
    const td3::Span<const double> commands = loop_->commands();
    bool is_written = true;
    for (std::size_t i = 0; i < commands.size(); ++i) {
      if (command_interfaces_[i].set_value(commands[i])) continue;
      loop_->note_failed_write(i);
      is_written = false;
    }
    return is_written;
  }

  void stop() {
    // The manager may have taken the interfaces back already.
    if (!std::exchange(is_active_, false) || command_interfaces_.empty()) return;
    read_states();
    loop_->deactivate();
    if (!write_commands())
      RCLCPP_ERROR(get_node()->get_logger(), "The safe commands could not all be written");
  }

  CallbackReturn release() {
    stop();
    timer_.reset();
    trip_.reset();
    reset_.reset();
    cmd_vel_.reset();
    loop_.reset();
    return CallbackReturn::SUCCESS;
  }

  std::shared_ptr<ControlLoop> loop_;
  bool is_active_ = false;
  rclcpp::SubscriptionBase::SharedPtr cmd_vel_;
  rclcpp::ServiceBase::SharedPtr trip_, reset_;
  rclcpp::TimerBase::SharedPtr timer_;
};

}  // namespace td3_controller

PLUGINLIB_EXPORT_CLASS(td3_controller::PolicyController, controller_interface::ControllerInterface)
