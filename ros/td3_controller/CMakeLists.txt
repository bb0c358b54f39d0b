cmake_minimum_required(VERSION 3.18)
project(td3_controller)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_package(ament_cmake REQUIRED)
find_package(controller_interface REQUIRED)
find_package(diagnostic_msgs REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(hardware_interface REQUIRED)
find_package(pluginlib REQUIRED)
find_package(rclcpp REQUIRED)
find_package(rclcpp_lifecycle REQUIRED)
find_package(std_srvs REQUIRED)
find_package(td3 REQUIRED)

add_library(td3_controller SHARED
  src/binding.cpp src/control_loop.cpp src/controller.cpp src/names.cpp)
# With a workspace's -ffast-math left on, the compiler would remove the checks for NaN.
target_compile_options(td3_controller PRIVATE
  -fno-fast-math -fno-finite-math-only -Wall -Wextra -Wshadow -Wconversion)
# With -z now, no symbol is looked up in an update.
target_link_options(td3_controller PRIVATE LINKER:-z,now LINKER:--no-undefined)
target_link_libraries(td3_controller PRIVATE
  controller_interface::controller_interface
  hardware_interface::hardware_interface
  pluginlib::pluginlib
  rclcpp::rclcpp
  rclcpp_lifecycle::rclcpp_lifecycle
  td3::td3
  ${diagnostic_msgs_TARGETS}
  ${geometry_msgs_TARGETS}
  ${std_srvs_TARGETS})

pluginlib_export_plugin_description_file(controller_interface plugin.xml)
install(TARGETS td3_controller LIBRARY DESTINATION lib)
install(DIRECTORY config DESTINATION share/td3_controller)
ament_package()
