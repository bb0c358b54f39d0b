# td3::cuda, with the kernels where nvcc is found. nvcc only compiles them into an image that the
# library holds as data: nothing links against CUDA, and the caller's project needs no CUDA language.
set(TD3_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where nvcc is found")
set(TD3_CUDA_ARCHITECTURES "80;90" CACHE STRING "Those that get machine code. Others compile PTX")

add_library(td3_cuda STATIC src/cuda/files.cpp src/runtime/dynamic_batcher.cpp)
add_library(td3::cuda ALIAS td3_cuda)
set_target_properties(td3_cuda PROPERTIES EXPORT_NAME cuda INTERPROCEDURAL_OPTIMIZATION OFF)
target_include_directories(td3_cuda PRIVATE src)
target_compile_options(td3_cuda PRIVATE -O1 -fno-lto)
target_link_libraries(td3_cuda PUBLIC td3 PRIVATE -pthread ${CMAKE_DL_LIBS})

if(NOT TD3_INSTALL)
  set_target_properties(td3_cuda PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

set(has_cuda OFF)
if(TD3_CUDA AND (NOT CMAKE_CROSSCOMPILING OR NOT TD3_CUDA STREQUAL AUTO))
  find_package(CUDAToolkit 12.0 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    # nvcc refuses a host compiler that is newer than itself.
    execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -x cu -E /dev/null
      RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE why)
    string(COMPARE EQUAL "${failed}" 0 has_cuda)
  else()
    set(why "there is no nvcc of CUDA 12 or later")
  endif()
  if(NOT has_cuda AND TD3_CUDA STREQUAL AUTO)
    message(STATUS "Building td3 without its CUDA kernels: ${why}")
  elseif(NOT has_cuda)
    message(FATAL_ERROR "TD3_CUDA is on, but ${why}")
  endif()
endif()
if(NOT has_cuda)
  target_sources(td3_cuda PRIVATE src/cuda/absent.cpp)
  return()
endif()

set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
# Denormals are flushed, as in a step on the processor.
set(nvcc_options -std=c++17 -ftz=true --threads 0 -Xfatbin=-compress-all
  -gencode=arch=compute_75,code=compute_75)
foreach(architecture IN LISTS TD3_CUDA_ARCHITECTURES)
  list(APPEND nvcc_options -gencode=arch=compute_75,code=sm_${architecture})
endforeach()
if(TD3_WERROR)
  list(APPEND nvcc_options -Werror=all-warnings)
endif()
file(GLOB kernel_sources ${PROJECT_SOURCE_DIR}/src/cuda/kernels/*)
add_custom_command(OUTPUT ${image} VERBATIM
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin ${nvcc_options} -I${PROJECT_SOURCE_DIR}/src
    -o ${image} ${PROJECT_SOURCE_DIR}/src/cuda/kernels/kernels.cu
  DEPENDS ${kernel_sources} src/cuda/instruction.hpp src/kernels/kernels.hpp
    src/kernels/elementwise.def)

target_sources(td3_cuda PRIVATE src/cuda/backend.cpp src/cuda/compile.cpp src/cuda/driver.cpp
  src/cuda/load.cpp src/cuda/pipeline.cpp ${image})
target_include_directories(td3_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set_source_files_properties(src/cuda/driver.cpp PROPERTIES OBJECT_DEPENDS ${image}
  COMPILE_DEFINITIONS TD3_KERNEL_IMAGE="${image}")
