file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)

# Device code is compiled at run time, so the library carries it as text.
set(root ${PROJECT_SOURCE_DIR}/src)
file(GLOB_RECURSE device_files CONFIGURE_DEPENDS RELATIVE ${root}
  ${root}/rules/*.hpp kernels/*.hpp *config.hpp *.cuh *.cu)
list(REMOVE_DUPLICATES device_files)
list(TRANSFORM device_files PREPEND ${root}/ OUTPUT_VARIABLE device_paths)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_sources.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${root} "-DFILES=${device_files}" -DOUTPUT=${embedded}
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_paths} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  COMMENT "Embedding device code"
  VERBATIM)
add_library(rapt_device_code OBJECT ${embedded})
target_link_libraries(rapt_device_code PRIVATE rapt_internal)

target_sources(rapt PRIVATE ${sources} $<TARGET_OBJECTS:rapt_device_code>)
target_include_directories(rapt_internal SYSTEM INTERFACE
  ${RAPT_CUDA_INCLUDE_DIR} ${RAPT_NVRTC_INCLUDE_DIR})
target_link_libraries(rapt PRIVATE ${CMAKE_DL_LIBS})
