cmake_minimum_required(VERSION 3.18)
project(td3 LANGUAGES CXX)

option(TD3_PYTHON "Build the Python extension" OFF)
option(TD3_TESTS "Build the tests (needs doctest)" OFF)
option(TD3_FUZZ "With the tests, build the fuzzer (needs Clang)" OFF)
option(TD3_WERROR "Treat warnings as errors" OFF)
set(TD3_SANITIZE "" CACHE STRING "Sanitizers for everything built here, as for -fsanitize=")

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "td3 needs GCC or Clang: its kernels use their vector extensions")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# These follow the caller's flags on the command line. With -ffast-math left on, the compiler would
# assume that no NaN exists and remove the checks for it.
add_compile_options(-fno-fast-math -Wall -Wextra -Wshadow -Wconversion)
if(TD3_WERROR)
  add_compile_options(-Werror)
endif()
if(TD3_SANITIZE)
  add_compile_options(-fsanitize=${TD3_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TD3_SANITIZE})
endif()

if(TD3_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

add_library(td3
  src/kernels/dispatch.cpp
  src/onnx/checksum.cpp
  src/onnx/reader.cpp
  src/onnx/signature.cpp
  src/onnx/types.cpp
  src/plan/algebra.cpp
  src/plan/builder.cpp
  src/plan/describe.cpp
  src/plan/fusion/copies.cpp
  src/plan/fusion/dense.cpp
  src/plan/fusion/fuse.cpp
  src/plan/fusion/patterns.cpp
  src/plan/layout.cpp
  src/plan/operators/constants.cpp
  src/plan/operators/elementwise.cpp
  src/plan/operators/index.cpp
  src/plan/operators/linear.cpp
  src/plan/operators/movement.cpp
  src/plan/operators/normalization.cpp
  src/plan/operators/operator.cpp
  src/plan/operators/recurrent.cpp
  src/plan/operators/reduction.cpp
  src/plan/operators/window.cpp
  src/plan/planner.cpp
  src/plan/shape.cpp
  src/runtime/contract.cpp
  src/runtime/evaluator.cpp
  src/runtime/json.cpp
  src/runtime/native.cpp
  src/runtime/policy.cpp
  src/runtime/policy_file.cpp
  src/runtime/runner.cpp
  src/runtime/status.cpp)
add_library(td3::td3 ALIAS td3)
target_compile_features(td3 PUBLIC cxx_std_17)
target_include_directories(td3 PUBLIC include PRIVATE src)

include(cmake/kernels.cmake)

if(TD3_PYTHON)
  add_subdirectory(python)
endif()
if(TD3_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
