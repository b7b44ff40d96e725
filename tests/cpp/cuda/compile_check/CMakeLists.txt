find_package(CLI11 2.1 REQUIRED)

add_library(kernel_faults OBJECT faults.cpp)
target_link_libraries(kernel_faults PRIVATE rapt_internal)
rapt_add_test(faults_test faults_test.cpp $<TARGET_OBJECTS:kernel_faults>)

add_executable(compile_check cases.cpp main.cpp)
target_link_libraries(compile_check PRIVATE rapt rapt_internal kernel_faults CLI11::CLI11)

add_test(NAME Kernels.sm_90a COMMAND compile_check)
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
set_tests_properties(Kernels.sm_90a PROPERTIES PROCESSORS ${cores})
