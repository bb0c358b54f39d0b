// The robot's SDK goes here. This one is MuJoCo. For a real robot, keep the three methods of
// `Robot`, and have them call the vendor's library. controller.cpp needs no change.
#pragma once

#include <mujoco/mujoco.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

/// Seconds from one `read` to the next.
constexpr double control_period = 0.002;

/// In SI units and the base's frame. Joints are in the order of `joint_names()`.
struct Readings {
  std::array<float, 3> gyro, gravity;
  std::vector<float> positions, speeds;
};

/// A motor gives stiffness * (target - position) - damping * speed.
struct MotorCommand {
  std::vector<float> targets, stiffness, damping;
};

class Robot {
 public:
  explicit Robot(const std::string& path) {
    char error[1000] = "";
    model_.reset(mj_loadXML(path.c_str(), nullptr, error, sizeof error));
    if (!model_) throw std::runtime_error(path + ": " + error);
    const int home = mj_name2id(model_.get(), mjOBJ_KEY, "home");
    if (home < 0 || model_->nq != 7 + model_->nu)
      throw std::runtime_error(path +
                               " needs a free base, a motor on each joint, and a key `home`");
    model_->opt.timestep = control_period;
    model_->opt.integrator = mjINT_IMPLICITFAST;
    model_->opt.iterations = 100;  // that integrator blows up with few
    model_->opt.ls_iterations = 50;
    for (int i = 0; i < model_->nu; ++i) make_servo(i);
    data_.reset(mj_makeData(model_.get()));
    mj_resetDataKeyframe(model_.get(), data_.get(), home);
  }

  std::vector<std::string> joint_names() const {
    std::vector<std::string> names;
    for (int i = 0; i < model_->nu; ++i) {
      const char* name = mj_id2name(model_.get(), mjOBJ_JOINT, joint(i));
      names.emplace_back(name ? name : "");
    }
    return names;
  }

  void read(Readings& readings) const {
    mjtNum rotation[9];
    mju_quat2Mat(rotation, data_->qpos + 3);
    for (int axis = 0; axis < 3; ++axis) {
      readings.gyro[axis] = static_cast<float>(data_->qvel[3 + axis]);
      readings.gravity[axis] = static_cast<float>(-rotation[6 + axis]);
    }
    for (int i = 0; i < model_->nu; ++i) {
      readings.positions[i] = static_cast<float>(data_->qpos[model_->jnt_qposadr[joint(i)]]);
      readings.speeds[i] = static_cast<float>(data_->qvel[model_->jnt_dofadr[joint(i)]]);
    }
  }

  /// In the simulator, this also lets one control period pass.
  void send(const MotorCommand& command) {
    for (int i = 0; i < model_->nu; ++i) {
      model_->actuator_gainprm[mjNGAIN * i] = command.stiffness[i];
      model_->actuator_biasprm[mjNBIAS * i + 1] = -command.stiffness[i];
      model_->actuator_biasprm[mjNBIAS * i + 2] = -command.damping[i];
      data_->ctrl[i] = command.targets[i];
    }
    mj_step(model_.get(), data_.get());
  }

  /// Only a simulator knows where the base is.
  ~Robot() {
    if (data_)
      std::printf("base at %.2f %.2f %.2f m\n", data_->qpos[0], data_->qpos[1], data_->qpos[2]);
  }

 private:
  int joint(int motor) const { return model_->actuator_trnid[2 * motor]; }

  /// Whatever actuator the model has, it keeps only its torque limit.
  void make_servo(int i) {
    mjtNum* limits = model_->actuator_forcerange + 2 * i;
    if (model_->actuator_biastype[i] == mjBIAS_NONE && model_->actuator_ctrllimited[i]) {
      mju_copy(limits, model_->actuator_ctrlrange + 2 * i, 2);
      model_->actuator_forcelimited[i] = true;
    }
    mju_scl(limits, limits, std::abs(model_->actuator_gear[6 * i]), 2);
    model_->actuator_gear[6 * i] = 1;
    model_->actuator_ctrllimited[i] = false;
    model_->actuator_biastype[i] = mjBIAS_AFFINE;
  }

  std::unique_ptr<mjModel, decltype(&mj_deleteModel)> model_{nullptr, mj_deleteModel};
  std::unique_ptr<mjData, decltype(&mj_deleteData)> data_{nullptr, mj_deleteData};
};
