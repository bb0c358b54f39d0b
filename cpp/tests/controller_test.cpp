// The ros2_control controller, up to where ROS begins.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "control_loop.hpp"
#include "guard/rules.hpp"
#include "models.hpp"
#include "names.hpp"

namespace {

using doctest::Approx;
using td3::Fault;
using td3_controller::Settings;
using Names = std::vector<std::string>;

constexpr double period = 0.02;

/// actions = obs, for the joints "a", "b" and so on. It has one term, "x", of that kind.
td3::Policy echo(const std::string& term, const std::string& action, td3::Metadata contract = {},
                 int size = 3) {
  const auto list = [&](const std::string& text) {
    std::string all;
    for (int i = 0; i < size; ++i) {
      all += (i ? ',' : '[') + text;
      std::replace(all.begin(), all.end(), '?', char('a' + i));
    }
    return all + ']';
  };
  test::Graph graph;
  graph.input("obs", {1, size}).node("Identity", {"obs"}, "actions").output("actions", {1, size});
  contract.insert({{"format_version", "2"},
                   {"observation_size", std::to_string(size)},
                   {"action_size", std::to_string(size)},
                   {"state_size", "0"},
                   {"observation_names", list("\"x.?\"")},
                   {"observation_terms", R"(["x"])"},
                   {"observation_term_sizes", '[' + std::to_string(size) + ']'},
                   {"observation_term_kinds", "[\"" + term + "\"]"},
                   {"action_names", list("\"?\"")},
                   {"action_kinds", list('"' + action + '"')},
                   {"period", "0.02"},
                   {"check.observations", list("0")},
                   {"check.actions", list("0")},
                   {"check.tolerance", list("0")}});
  return td3::Policy::from_bytes(graph.sealed(contract));
}

const td3::Metadata gains = {{"extras.kp", "[10, 20, 30]"}, {"extras.Joint_Damping", "[1, 2, 3]"}};

td3::Policy walker() {
  return test::walker(
      {{"action_names", R"(["knee"])"},
       {"observation_names", R"(["gyro.x", "gyro.y", "gyro.z", "gravity.x", "gravity.y",
                                 "gravity.z", "joint_pos.knee"])"}});
}

Settings with_gains(const std::string& how = "") {
  Settings settings;
  settings.imu = "imu";
  settings.blend_time = 0;
  settings.gains = how;
  if (how == "effort") settings.max_effort = {100};
  return settings;
}

/// An upright robot at rest, with its interfaces by name.
struct Robot : td3_controller::ControlLoop {
  explicit Robot(const td3::Policy& policy, const Settings& settings = with_gains(),
                 double control_period = period)
      : ControlLoop(policy, settings, control_period) {
    for (const std::string& name : binding().states) state(name) = name == "imu/orientation.w";
  }

  static std::size_t place(const Names& names, const std::string& name) {
    const auto found = std::find(names.begin(), names.end(), name);
    REQUIRE(found != names.end());
    return std::size_t(found - names.begin());
  }
  double& state(const std::string& name) { return states()[place(binding().states, name)]; }
  double command(const std::string& name) { return commands()[place(binding().commands, name)]; }

  void turn(double x, double y, double z, double w) {
    state("imu/orientation.x") = x;
    state("imu/orientation.y") = y;
    state("imu/orientation.z") = z;
    state("imu/orientation.w") = w;
  }

  td3::Status run(int updates = 1) {
    while (updates--) update(period);
    return report().status;
  }

  bool sends(const std::vector<double>& expected) const {
    return std::equal(expected.begin(), expected.end(), commands().begin(), commands().end(),
                      [](double a, double b) { return std::abs(a - b) < 1e-5; });
  }
};

void check_refused(const td3::Policy& policy, const Settings& settings, const Names& causes,
                   double control_period = period) {
  std::string message;
  try {
    const td3_controller::ControlLoop loop(policy, settings, control_period);
  } catch (const td3::Error& error) {
    message = error.what();
  }
  for (const std::string& cause : causes) {
    INFO(message, " lacks ", cause);
    CHECK(message.find(cause) != std::string::npos);
  }
}

}  // namespace

TEST_SUITE_BEGIN("controller");

TEST_CASE("terms and actions bind by kind, to the robot's own names") {
  Settings settings = with_gains("interfaces");
  settings.joints = {"hip_joint", "Knee_joint"};
  const Robot robot(walker(), settings);
  CHECK(robot.binding().states == Names{"imu/angular_velocity.x", "imu/angular_velocity.y",
                                        "imu/angular_velocity.z", "imu/orientation.x",
                                        "imu/orientation.y", "imu/orientation.z",
                                        "imu/orientation.w", "Knee_joint/position"});
  CHECK(robot.binding().commands == Names{"Knee_joint/position", "Knee_joint/kp", "Knee_joint/kd"});

  settings = with_gains();
  settings.joints = {"c", "joint_B", "A", "a"};
  const Robot wheels(echo("joint_velocity", "joint_torque"), settings);
  CHECK(wheels.binding().states == Names{"a/velocity", "joint_B/velocity", "c/velocity"});
  CHECK(wheels.binding().commands == Names{"a/effort", "joint_B/effort", "c/effort"});
}

TEST_CASE("the controller knows the gains by the same names as the guard") {
  using td3::detail::Gain;
  for (const std::string prefix : {"", "default_", "Joint ", "motor-", "default_dof_", "arm_"}) {
    for (const char* word : {"Stiffness", "kp", "kps", "p_gain", "p_gains", "damping", "KD", "kds",
                             "d_gain", "d_gains", "ki"}) {
      const Gain gain = td3::detail::gain_named(prefix + word);
      CHECK(td3_controller::is_stiffness(prefix + word) == (gain == Gain::stiffness));
      CHECK(td3_controller::is_damping(prefix + word) == (gain == Gain::damping));
    }
  }
}

TEST_CASE("what cannot be bound is refused, with every cause") {
  check_refused(walker(), {}, {"'gyro' needs `imu`", "'gravity' needs `imu`", "Set `gains`"});
  check_refused(test::walker(), {}, {"'joint_pos' does not name its joints", "have no names"});
  check_refused(test::accumulator(), {}, {"`terms.observation`"});
  check_refused(echo("linear_velocity", "unknown"), {}, {"`terms.x`", "'c' has no kind"});
  check_refused(echo("velocity_command", "gripper", {}, 2), {},
                {"cmd_vel has 3", "`gripper_is_position`"});
  check_refused(echo("joint_position", "delta"), {}, {"`position_limits.a`"});
  check_refused(walker(), with_gains("interfaces"), {"whole multiple"}, 0.003);
  check_refused(walker(), with_gains("efort"), {"Set `gains`"});
  check_refused(echo("gravity", "joint_position"), with_gains("effort"), {"no stiffness"});
  check_refused(echo("gravity", "joint_position", {{"extras.kp", "[1, 1, 1]"}}),
                with_gains("effort"), {"both a stiffness and a damping"});

  Settings settings = with_gains("effort");
  settings.joints = {"A", "a_joint", "b"};
  settings.terms = {{"x", {"one"}}, {"y", {}}};
  settings.max_effort = {};
  settings.command_interface = "effort";
  settings.position_limits = {{"b", {0, 1}}};
  check_refused(echo("unknown", "joint_position", gains), settings,
                {"Several of `joints` fit 'a'", "None of `joints` fits 'c'", "needs 3 state",
                 "no term 'y'", "needs `max_effort`", "only for actions", "only for deltas"});

  settings = with_gains();
  settings.joints = {"a", "c"};
  check_refused(echo("gravity", "joint_torque", {{"action_names", R"(["a", "A", "c"])"}}), settings,
                {"Several actions drive the joint 'a'"});
  settings = with_gains();
  settings.cmd_vel_timeout = NAN;
  check_refused(echo("velocity_command", "joint_velocity"), settings, {"cmd_vel_timeout"});
}

TEST_CASE("gravity is the world's down in the base's frame") {
  Robot robot(echo("gravity", "joint_torque"));
  robot.activate();
  const double s = std::sin(0.15), c = std::cos(0.15);
  const auto gives = [&](const std::vector<double>& gravity) {
    return robot.run().ok() && robot.sends(gravity);
  };
  CHECK(gives({0, 0, -1}));
  robot.turn(s, 0, 0, c);  // the left side goes up
  CHECK(gives({0, -std::sin(0.3), -std::cos(0.3)}));
  robot.turn(0, 1.005 * s, 0, 1.005 * c);  // the nose goes down
  CHECK(gives({std::sin(0.3), 0, -std::cos(0.3)}));
  robot.turn(0.5, 0.5, 0.5, 0.5);  // the base's y is the world's z
  CHECK(gives({0, -1, 0}));
}

TEST_CASE("a quaternion comes in the term's order, and a bad one is a fault") {
  for (const std::string order : {"wxyz", "xyzw", "none"}) {
    Robot robot(echo("gravity", "joint_torque",
                     {{"observation_term_quaternions", "[\"" + order + "\"]"}},
                     order == "none" ? 3 : 4));
    robot.activate();
    robot.turn(0.1, 0.3, 0.3, 0.9);
    CHECK(robot.run().ok());
    if (order == "wxyz") CHECK(robot.sends({0.9, 0.1, 0.3, 0.3}));
    if (order == "xyzw") CHECK(robot.sends({0.1, 0.3, 0.3, 0.9}));
    for (const double w : {0.0, 0.9, 1.1}) {
      robot.turn(0, 0, 0, w);
      CHECK(robot.run().fault == Fault::non_finite_observation);
      CHECK(*robot.report().interface == "imu/orientation.w");
    }
  }
}

TEST_CASE("cmd_vel is clipped to the range, and zero when it is stale") {
  Robot robot(echo("velocity_command", "joint_velocity",
                   {{"observation_low", "[0.5, -1, -1]"}, {"observation_high", "[2, 1, 1]"}}));
  robot.set_cmd_vel({1, 1, 1});
  robot.activate();
  robot.run();
  CHECK(robot.sends({0, 0, 0}));
  robot.set_cmd_vel({3, -3, 0.5});
  robot.run(24);
  CHECK(robot.sends({2, -1, 0.5}));
  CHECK(robot.run(2).ok());
  CHECK(robot.sends({0, 0, 0}));
  CHECK(robot.report().is_cmd_vel_stale);
  for (const double age : {1.0, -1.0}) {
    robot.set_cmd_vel({1, 1, 1}, age);
    robot.run();
    CHECK(robot.sends({0, 0, 0}));
  }
  robot.set_cmd_vel({HUGE_VAL, 0, 0});
  CHECK(robot.run().fault == Fault::non_finite_observation);
}

TEST_CASE("activation blends from the pose, and needs one that is plausible") {
  Settings settings = with_gains("interfaces");
  settings.blend_time = 0.2;
  Robot robot(walker(), settings);
  for (const double position : {double(NAN), 1e6}) {
    robot.state("knee/position") = position;
    CHECK_THROWS_WITH(robot.activate(), "cannot start from what 'knee/position' reads");
  }
  robot.state("knee/position") = 1;
  robot.activate();
  CHECK(robot.sends({1, 40, 2}));
  robot.run();
  CHECK(robot.sends({0.9, 40, 2}));
  robot.run(9);
  CHECK(robot.sends({0, 40, 2}));
}

TEST_CASE("a latch reaches the gains, and only a reset that is possible ends it") {
  Robot robot(walker(), with_gains("interfaces"));
  CHECK_THROWS_WITH(robot.request_reset(), "the controller is not active");
  robot.activate();
  CHECK_THROWS_WITH(robot.request_reset(), "the guard has not latched");
  robot.turn(1, 0, 0, 0);
  CHECK(robot.run().fault == Fault::tilted);
  CHECK(robot.sends({0, 0, 2}));
  robot.turn(0, 0, 0, 1);

  robot.request_reset();
  robot.state("knee/position") = NAN;
  CHECK(robot.run().latched);
  CHECK_THROWS_WITH(robot.request_reset(), "cannot start from what 'knee/position' reads");
  robot.state("knee/position") = 0;
  CHECK(robot.run(5).latched);  // that reset does not come later

  robot.request_reset();
  robot.trip();
  CHECK_THROWS_WITH(robot.request_reset(), "a trip has not taken effect yet");
  CHECK(robot.run(5).latched);

  robot.request_reset();
  CHECK(robot.run().ok());
  CHECK(robot.command("knee/kp") == Approx(40.0 / 25));
}

TEST_CASE("a trip waits for an activation, and each activation has the policy's gains") {
  Robot robot(walker(), with_gains("interfaces"));
  robot.trip();
  robot.activate();
  CHECK(robot.run().fault == Fault::tripped);
  robot.deactivate();
  robot.activate();
  CHECK(robot.run().ok());
  CHECK(robot.sends({0, 40, 2}));
}

TEST_CASE("a computed effort follows each reading and a latch, within its limit") {
  Robot robot(walker(), with_gains("effort"), period / 10);
  CHECK(robot.binding().commands == Names{"knee/effort"});
  robot.activate();
  robot.state("imu/angular_velocity.x") = 1;  // the target
  robot.run();
  robot.state("knee/position") = 0.25;
  robot.state("knee/velocity") = 3;
  robot.run();
  CHECK(robot.sends({40 * 0.75 - 2 * 3}));
  robot.state("knee/position") = -10;
  robot.run();
  CHECK(robot.sends({100}));
  for (const double position : {double(NAN), 1e6}) {
    robot.state("knee/position") = position;
    CHECK(!robot.run().ok());
    CHECK(robot.sends({-2 * 3}));
  }
  robot.state("knee/position") = 0;
  robot.state("knee/velocity") = NAN;  // which the policy does not observe
  CHECK(robot.run().fault == Fault::non_finite_observation);
  CHECK(*robot.report().interface == "knee/velocity");
  CHECK(robot.sends({0}));
  robot.state("knee/velocity") = 3;
  robot.trip();
  robot.run();
  CHECK(robot.sends({-2 * 3}));
  robot.deactivate();
  CHECK(robot.sends({0}));
}

TEST_CASE("each kind of action meets the gains as in td3 sim") {
  td3::Metadata contract = gains;
  contract["action_kinds"] = R"(["joint_position", "joint_velocity", "joint_torque"])";
  const td3::Policy policy = echo("velocity_command", "", contract);
  Robot computed(policy, with_gains("effort")), sent(policy, with_gains("interfaces"));
  for (const char* joint : {"a", "b", "c"}) computed.state(joint + std::string("/velocity")) = 1;
  for (Robot* robot : {&computed, &sent}) {
    robot->activate();
    robot->set_cmd_vel({2, 3, 4});
    robot->run();
  }
  CHECK(computed.sends({10 * 2 - 1, 2 * (3 - 1), 4 - 3}));
  CHECK(sent.sends({2, 10, 1, 3, 0, 2, 4, 0, 3}));
  CHECK(Robot(policy, with_gains("ignore")).binding().commands ==
        Names{"a/position", "b/velocity", "c/effort"});
}

TEST_CASE("deltas add up once a period, from the pose and within the limits") {
  Settings settings = with_gains();
  settings.position_limits = {{"a", {-2, 2}}, {"b", {0, 1.15}}, {"c", {0, 0.5}}};
  Robot robot(echo("velocity_command", "delta"), settings, period / 2);
  for (double& position : robot.states()) position = 1;
  robot.activate();
  robot.set_cmd_vel({0.1, 0.1, 0.1});
  robot.run(4);
  CHECK(robot.sends({1.2, 1.15, 1}));
  robot.trip();
  robot.run(4);
  CHECK(robot.sends({1.2, 1.15, 1}));
}

TEST_CASE("positions without a kind do not jump at a latch") {
  Settings settings = with_gains();
  settings.terms = {{"x", {"s/3", "s/2", "s/1"}}};
  settings.command_interface = "position";
  Robot robot(echo("unknown", "unknown"), settings);
  robot.activate();
  robot.state("s/1") = 1;
  robot.run();
  CHECK(robot.sends({0, 0, 1}));
  robot.trip();
  robot.run();
  CHECK(robot.command("c/position") == Approx(0.96));
}

TEST_CASE("commands that do not get through are faults, and latch") {
  Robot robot(walker(), with_gains("interfaces"));
  robot.activate();
  for (int update = 0; update < 4; ++update) {
    robot.note_failed_write(1);
    CHECK(robot.run().latched == (update == 3));
    CHECK(*robot.report().interface == "knee/kp");
  }
}

TEST_CASE("deactivation leaves joints where they are, a gripper closed, and a latch's gains") {
  Settings settings = with_gains();
  settings.gripper_is_position = true;
  Robot arm(echo("velocity_command", "",
                 {{"action_kinds", R"(["joint_position", "joint_velocity", "gripper"])"}}),
            settings);
  arm.activate();
  arm.set_cmd_vel({1, 2, 3});
  arm.run();
  arm.state("a/position") = 0.5;
  arm.deactivate();
  CHECK(arm.sends({0.5, 0, 3}));
  CHECK(!arm.report().is_active);

  Robot robot(walker(), with_gains("interfaces"));
  robot.state("knee/position") = 1;
  robot.activate();
  robot.state("knee/position") = NAN;
  robot.deactivate();
  CHECK(robot.sends({1, 0, 2}));
}

TEST_CASE("another thread's cmd_vel arrives whole, and its trip latches") {
  Robot robot(echo("velocity_command", "joint_velocity"));
  robot.activate();
  std::thread other([&] {
    for (double speed = 0; speed < 2000; ++speed) {
      robot.set_cmd_vel({speed, speed, speed});
      (void)robot.report();
    }
    robot.trip();
  });
  bool is_whole = true;
  while (!robot.run().latched) is_whole &= robot.commands()[0] == robot.commands()[2];
  other.join();
  CHECK(is_whole);
}

TEST_SUITE_END();
