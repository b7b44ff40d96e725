# Installs the library, its headers and what find_package(rapt) needs.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/rapt)
configure_file(${CMAKE_CURRENT_LIST_DIR}/raptConfig.cmake.in raptConfig.cmake @ONLY)
write_basic_package_version_file(raptConfigVersion.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS rapt EXPORT raptTargets)
install(DIRECTORY include/rapt TYPE INCLUDE)
install(EXPORT raptTargets NAMESPACE rapt:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/raptConfig.cmake ${PROJECT_BINARY_DIR}/raptConfigVersion.cmake
  DESTINATION ${package_folder})
