pybind11_add_module(_core NO_EXTRAS module.cpp channels.cpp contract.cpp gpu.cpp plan.cpp
  policy.cpp realtime.cpp remote.cpp rules.cpp runner.cpp server.cpp)
target_link_libraries(_core PRIVATE td3_serving td3::cuda)
# In two groups, since each file alone spends its time on pybind11's templates.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)
install(TARGETS _core LIBRARY DESTINATION td3_serve)
