# The stand-ins for the driver and NVRTC.

function(rapt_add_stand_in name)
  add_library(${name} SHARED ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${name}.cpp)
  target_link_libraries(${name} PRIVATE rapt_internal)
  target_include_directories(${name} SYSTEM INTERFACE ${RAPT_CUDA_INCLUDE_DIR})
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET default)
endfunction()

rapt_add_stand_in(fake_nvrtc)
rapt_add_stand_in(fake_driver)
# Named like the real driver, so that the runtime's dlopen finds it already loaded.
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
