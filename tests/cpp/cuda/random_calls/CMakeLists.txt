# tools/compare builds this folder against other commits too, so the library is rapt_SOURCE_DIR.
set(root ${rapt_SOURCE_DIR}/src)
set(script ${CMAKE_CURRENT_SOURCE_DIR}/kernel_parameters.cmake)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/kernel_parameters.inc)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${root}/cuda/*.cu ${root}/cuda/*.hpp)
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${CMAKE_COMMAND} -DROOT=${root} -DOUTPUT=${generated} -P ${script}
  DEPENDS ${kernels} ${script}
  VERBATIM)
add_library(kernel_parameters STATIC kernel_parameters.cpp ${generated})
target_include_directories(kernel_parameters SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(kernel_parameters PRIVATE ${rapt_SOURCE_DIR})
target_link_libraries(kernel_parameters PRIVATE rapt_internal fake_driver)

# It does not link rapt_internal, so it can include only the public headers.
add_library(random_calls STATIC
  append.cpp attention.cpp block_mask.cpp cross_entropy.cpp draw.cpp merge.cpp random_calls.cpp
  rotary.cpp rows.cpp)
target_compile_options(random_calls PRIVATE $<TARGET_PROPERTY:rapt_internal,INTERFACE_COMPILE_OPTIONS>)
target_compile_definitions(random_calls PRIVATE FAKE_NVRTC="$<TARGET_FILE:fake_nvrtc>")
target_link_libraries(random_calls PUBLIC rapt fake_driver PRIVATE kernel_parameters)
add_dependencies(random_calls fake_nvrtc)

add_executable(record_calls record_calls.cpp)
target_link_libraries(record_calls PRIVATE random_calls)

rapt_add_test(random_calls_test random_calls_test.cpp launch_order_test.cpp status_test.cpp)
target_link_libraries(random_calls_test PRIVATE random_calls)
