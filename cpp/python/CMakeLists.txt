find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 3.0 CONFIG REQUIRED)

pybind11_add_module(_core NO_EXTRAS module.cpp contract.cpp plan.cpp policy.cpp realtime.cpp runner.cpp)
target_include_directories(_core PRIVATE ../src)
target_link_libraries(_core PRIVATE td3::td3)
install(TARGETS _core LIBRARY DESTINATION td3_serve)
