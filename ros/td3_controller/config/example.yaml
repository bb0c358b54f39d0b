# A legged policy, on motors that take a position and gains. See docs/ros2-control.md.
controller_manager:
  ros__parameters:
    update_rate: 500  # Hz; a whole multiple of the policy's rate
    walk:
      type: td3_controller/PolicyController

walk:
  ros__parameters:
    policy: /path/to/policy.onnx
    imu: imu_sensor
    gains: interfaces  # to JOINT/kp and JOINT/kd

    # For motors that take only an effort:
    # gains: effort
    # max_effort: [23.7]

    # Where the robot's names differ from the policy's. Their order does not matter.
    # joints: [FL_hip_joint, FL_thigh_joint, FL_calf_joint]

    # For a term that no joint and no IMU gives:
    # terms:
    #   base_lin_vel: [estimator/velocity.x, estimator/velocity.y, estimator/velocity.z]
