# Run at install: writes ${header} for td3/abi.hpp, from the symbols of ${library}. Only the built
# library knows its flags, which may come from a toolchain, the command line or a parent project.
file(STRINGS ${library} symbols REGEX "rebuild_td3_with")
set(text "// How the installed td3 was built. See abi.hpp.\n")
set(macros LIBCXX GLIBCXX_DEBUG CXX11_ABI)
set(marks with_stdlib_libcxx with_D_GLIBCXX_DEBUG with_D_GLIBCXX_USE_CXX11_ABI_1)
foreach(macro mark IN ZIP_LISTS macros marks)
  if(symbols MATCHES ${mark})
    string(APPEND text "#define TD3_LIBRARY_${macro} 1\n")
  else()
    string(APPEND text "#define TD3_LIBRARY_${macro} 0\n")
  endif()
endforeach()
file(CONFIGURE OUTPUT ${header} CONTENT "${text}")
