find_package(nanobind CONFIG REQUIRED HINTS ${rapt_python_path} PATH_SUFFIXES nanobind/cmake)
find_path(RAPT_DLPACK_INCLUDE_DIR dlpack.h REQUIRED
  HINTS ${rapt_python_path} PATH_SUFFIXES tvm_ffi/include/dlpack torch/include/ATen)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_core SYSTEM PRIVATE ${RAPT_DLPACK_INCLUDE_DIR})
target_link_libraries(_core PRIVATE rapt rapt_internal)
target_link_options(_core PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION rapt)
else()
  # Beside the package's sources, so that PYTHONPATH=python imports a development build.
  set_target_properties(_core PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/rapt)
endif()
