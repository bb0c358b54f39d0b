find_path(DOCTEST_INCLUDE_DIR doctest/doctest.h REQUIRED NO_CMAKE_FIND_ROOT_PATH)

# Only doctest's own folder is put on the path: a cross build must not see the host's headers.
file(COPY ${DOCTEST_INCLUDE_DIR}/doctest/doctest.h DESTINATION include/doctest)

add_library(td3_test_support OBJECT main.cpp models.cpp)
target_include_directories(td3_test_support SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/include)
target_include_directories(td3_test_support PUBLIC ../src)
target_link_libraries(td3_test_support PUBLIC td3::td3)
target_compile_options(td3_test_support PUBLIC -O0)

# The part of the ros2_control controller that needs no ROS.
set(controller ${PROJECT_SOURCE_DIR}/../ros/td3_controller/src)
add_library(td3_control_loop OBJECT
  ${controller}/binding.cpp ${controller}/control_loop.cpp ${controller}/names.cpp)
target_include_directories(td3_control_loop PUBLIC ${controller})
target_link_libraries(td3_control_loop PUBLIC td3::td3)
target_compile_options(td3_control_loop PRIVATE -O0)

function(td3_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE td3_test_support)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

td3_add_test(unit_tests batch_test.cpp c_interface_test.cpp contract_test.cpp controller_test.cpp
  doubles_test.cpp guard_test.cpp helpers_test.cpp int8_test.cpp dynamic_batcher_test.cpp kernels_test.cpp
  legged_test.cpp onnxruntime_test.cpp options_test.cpp prepare_test.cpp
  reader_test.cpp recording_test.cpp serving_test.cpp swap_test.cpp)
target_link_libraries(unit_tests PRIVATE td3_control_loop td3_serving td3::cuda)
target_compile_definitions(unit_tests PRIVATE TD3_ONNXRUNTIME=$<BOOL:${TD3_ONNXRUNTIME}>)
if(TD3_SANITIZE)
  target_compile_definitions(unit_tests PRIVATE TD3_SANITIZED)
endif()

if(TD3_ONNXRUNTIME)
  td3_add_test(old_onnxruntime_tests old_onnxruntime_test.cpp)
  target_include_directories(old_onnxruntime_tests SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
endif()

# Linked with the flag too, which makes the process flush denormals.
td3_add_test(fast_math_tests fast_math_test.cpp)
target_compile_options(fast_math_tests PRIVATE -O2 -ffast-math)
target_link_options(fast_math_tests PRIVATE -ffast-math)

# Sanitizers bring their own malloc, and an emulator makes system calls of its own.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT TD3_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  td3_add_test(real_time_tests real_time_test.cpp)
  target_link_libraries(real_time_tests PRIVATE td3_control_loop)

  # Only what threads share is built again with the sanitizer. The rest comes from the library.
  td3_add_test(thread_tests batch_test.cpp dynamic_batcher_test.cpp legged_test.cpp swap_test.cpp
    ../src/guard/guard.cpp ../src/guard/interface.cpp ../src/guard/motion.cpp ../src/guard/rules.cpp
    ../src/guard/runaway.cpp ../src/guard/runner.cpp ../src/guard/policy_slot.cpp ../src/guard/sensors.cpp
    ../src/recording/file.cpp ../src/recording/recorder.cpp ../src/recording/ring.cpp
    ../src/runtime/batch.cpp ../src/runtime/thread_pool.cpp
    ../src/runtime/executor.cpp ../src/runtime/dynamic_batcher.cpp ../src/runtime/policy.cpp)
  target_compile_options(thread_tests PRIVATE -fsanitize=thread)
  target_link_options(thread_tests PRIVATE -fsanitize=thread)
endif()

if(TD3_FUZZ)
  foreach(name fuzzer request_fuzzer)
    add_executable(${name} ${name}.cpp)
    target_link_libraries(${name} PRIVATE td3_serving)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  endforeach()
endif()
