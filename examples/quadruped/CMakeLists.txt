# cmake -S examples/quadruped -B build/quadruped -Dtd3_DIR=$(td3 --cmake-dir)
cmake_minimum_required(VERSION 3.18)
project(quadruped CXX)

find_package(td3 REQUIRED)
add_executable(controller controller.cpp)
target_link_libraries(controller PRIVATE td3::td3)

# The robot's SDK. MuJoCo's Python package has its C library and headers.
find_package(Python REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import mujoco; print(mujoco.__path__[0], end='')"
  OUTPUT_VARIABLE mujoco)
file(GLOB mujoco_library ${mujoco}/libmujoco.so.*)
if(NOT mujoco_library)
  message(FATAL_ERROR "${Python_EXECUTABLE} lacks MuJoCo. Install td3 with its mujoco extra")
endif()
target_include_directories(controller SYSTEM PRIVATE ${mujoco}/include)
target_link_libraries(controller PRIVATE ${mujoco_library})
