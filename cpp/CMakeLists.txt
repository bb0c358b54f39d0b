cmake_minimum_required(VERSION 3.18)
project(td3 VERSION 0.1.0 LANGUAGES CXX)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" is_top_level)

option(TD3_ONNXRUNTIME "Add the ONNX Runtime back end, which is not real-time" OFF)
option(TD3_INSTALL "Install the library with the project" ${is_top_level})
option(TD3_PYTHON "Build the Python extension" OFF)
option(TD3_TESTS "Build the tests (needs doctest)" OFF)
option(TD3_FUZZ "With the tests, build the fuzzer (needs Clang)" OFF)
option(TD3_WERROR "Treat warnings as errors" OFF)
set(TD3_SANITIZE "" CACHE STRING "Sanitizers for everything built here, as for -fsanitize=")

if(is_top_level AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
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
add_compile_options(-fno-fast-math -fno-finite-math-only -Wall -Wextra -Wshadow -Wconversion)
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
  src/abi.cpp
  src/c_interface.cpp
  src/floats.cpp
  src/guard/guard.cpp
  src/guard/interface.cpp
  src/guard/motion.cpp
  src/guard/rules.cpp
  src/guard/runaway.cpp
  src/guard/runner.cpp
  src/guard/policy_slot.cpp
  src/guard/sensors.cpp
  src/guard/status.cpp
  src/kernels/dispatch.cpp
  src/onnx/checksum.cpp
  src/onnx/reader.cpp
  src/onnx/signature.cpp
  src/onnx/types.cpp
  src/plan/algebra.cpp
  src/plan/builder.cpp
  src/plan/describe.cpp
  src/plan/early.cpp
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
  src/plan/windows.cpp
  src/realtime.cpp
  src/recording/file.cpp
  src/recording/recorder.cpp
  src/recording/ring.cpp
  src/runtime/aligned.cpp
  src/runtime/batch.cpp
  src/runtime/check_vectors.cpp
  src/runtime/contract.cpp
  src/runtime/thread_pool.cpp
  src/runtime/executor.cpp
  src/runtime/json.cpp
  src/runtime/native.cpp
  src/runtime/policy.cpp
  src/runtime/policy_file.cpp
  src/runtime/probe.cpp
  src/runtime/validator.cpp
  src/weights/floats.cpp
  src/weights/int8.cpp
  src/weights/tolerance.cpp
  src/weights/trials.cpp)
add_library(td3::td3 ALIAS td3)
target_compile_features(td3 PUBLIC cxx_std_17)
target_include_directories(td3 PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
# Link-time optimisation would mix this code with the caller's, and so with the caller's flags.
set_target_properties(td3 PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_options(td3 PRIVATE -fno-lto)
target_link_libraries(td3 PRIVATE -pthread)

# The loader's files are compiled in groups: each alone spends its time on the same templates.
set_target_properties(td3 PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources td3 SOURCES)
foreach(source IN LISTS sources)
  if(source MATCHES "^src/(plan/operators|plan|onnx)/")
    string(MAKE_C_IDENTIFIER ${CMAKE_MATCH_1} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endif()
endforeach()

# What a step runs is optimised whatever the build type; the rest is kept small.
if(NOT TD3_SANITIZE)
  target_compile_options(td3 PRIVATE -Os)
  set_source_files_properties(src/floats.cpp src/guard/guard.cpp src/guard/motion.cpp src/guard/runaway.cpp
    src/guard/sensors.cpp src/guard/runner.cpp src/recording/ring.cpp
    src/runtime/batch.cpp src/runtime/executor.cpp PROPERTIES COMPILE_OPTIONS -O3)
  # These visit every weight, or every element of many trials, while a policy loads.
  set_source_files_properties(src/weights/floats.cpp src/weights/int8.cpp src/weights/trials.cpp
    PROPERTIES COMPILE_OPTIONS -O1)
endif()

# A C program that links the static library needs the C++ runtime named.
set(cxx_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER cxx_runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
list(TRANSFORM cxx_runtime PREPEND -l)
if(BUILD_SHARED_LIBS)
  # With -z now, no symbol is looked up in a step.
  target_link_options(td3 PRIVATE -fno-fast-math LINKER:-z,now
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
else()
  foreach(library IN LISTS cxx_runtime)
    target_link_libraries(td3 INTERFACE $<$<LINK_LANGUAGE:C>:${library}>)
  endforeach()
endif()

if(TD3_ONNXRUNTIME)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h REQUIRED
    PATH_SUFFIXES onnxruntime onnxruntime/core/session)
  find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
  target_sources(td3 PRIVATE src/onnxruntime/backend.cpp)
  set_source_files_properties(src/onnxruntime/backend.cpp PROPERTIES
    COMPILE_OPTIONS "-isystem;${ONNXRUNTIME_INCLUDE_DIR}")
  target_link_libraries(td3 PRIVATE ${ONNXRUNTIME_LIBRARY})
  # conda-forge's build needs a newer C++ runtime than the compiler may have. One lies beside it.
  target_link_options(td3 INTERFACE LINKER:--allow-shlib-undefined)
else()
  target_sources(td3 PRIVATE src/onnxruntime/absent.cpp)
endif()

include(cmake/kernels.cmake)
include(cmake/cuda.cmake)

if(TD3_INSTALL)
  include(cmake/install.cmake)
endif()
if(TD3_PYTHON OR TD3_TESTS)
  add_subdirectory(src/serving)
endif()
if(TD3_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 3.0 CONFIG REQUIRED)
  add_subdirectory(python)
  add_subdirectory(learner)
endif()
if(TD3_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
