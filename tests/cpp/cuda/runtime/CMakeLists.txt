# Named like the real driver, so that the runtime's dlopen finds it already loaded.
add_library(fake_driver SHARED fake_driver.cpp)
target_link_libraries(fake_driver PRIVATE rapt_internal)
set_target_properties(fake_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)

rapt_add_test(runtime_test compiler_test.cpp disk_cache_test.cpp kernel_test.cpp)
target_link_libraries(runtime_test PRIVATE fake_driver)
