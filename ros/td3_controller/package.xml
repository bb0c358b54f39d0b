<?xml version="1.0"?>
<package format="3">
  <name>td3_controller</name>
  <version>0.1.0</version>
  <description>A ros2_control controller that runs a td3 policy behind its safety guard.</description>
  <maintainer email="noreply@example.invalid">The td3 authors</maintainer>
  <license>MIT</license>

  <buildtool_depend>ament_cmake</buildtool_depend>

  <!-- It has no rosdep key. colcon builds it from cpp/ in this repository. -->
  <depend>td3</depend>

  <depend>controller_interface</depend>
  <depend>diagnostic_msgs</depend>
  <depend>geometry_msgs</depend>
  <depend>hardware_interface</depend>
  <depend>pluginlib</depend>
  <depend>rclcpp</depend>
  <depend>rclcpp_lifecycle</depend>
  <depend>std_srvs</depend>

  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>
