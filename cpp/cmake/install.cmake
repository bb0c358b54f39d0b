# The headers, the library, and what find_package and pkg-config read. All paths are relative, so
# the installed tree can be moved, as it is inside the Python package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(TD3_PYTHON)
  set(CMAKE_INSTALL_INCLUDEDIR td3_serve/cpp/include)
  set(CMAKE_INSTALL_LIBDIR td3_serve/cpp/lib)
endif()
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/td3)

install(DIRECTORY include/td3 DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}
  PATTERN library_abi.hpp EXCLUDE)
set(abi_header ${CMAKE_CURRENT_BINARY_DIR}/library_abi.hpp)
install(CODE "set(library [[$<TARGET_FILE:td3>]])\nset(header [[${abi_header}]])")
install(SCRIPT cmake/library_abi.cmake)
install(FILES ${abi_header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/td3)
install(TARGETS td3 td3_cuda EXPORT td3Targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}
  ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(EXPORT td3Targets NAMESPACE td3:: FILE td3Config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(td3ConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/td3ConfigVersion.cmake DESTINATION ${package_dir})

get_filename_component(from ${CMAKE_INSTALL_LIBDIR}/pkgconfig ABSOLUTE BASE_DIR ${CMAKE_INSTALL_PREFIX})
get_filename_component(to ${CMAKE_INSTALL_INCLUDEDIR} ABSOLUTE BASE_DIR ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH pc_include ${from} ${to})
if(NOT BUILD_SHARED_LIBS)
  list(JOIN cxx_runtime " " pc_libraries)
  string(APPEND pc_libraries " -pthread ${ONNXRUNTIME_LIBRARY}")
endif()
configure_file(cmake/td3.pc.in td3.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/td3.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
