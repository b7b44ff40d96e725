include(stand_ins.cmake)

rapt_add_test(runtime_test compiler_test.cpp disk_cache_test.cpp kernel_test.cpp)
target_link_libraries(runtime_test PRIVATE fake_driver)
