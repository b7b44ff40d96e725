find_package(CLI11 2.1 REQUIRED)

add_library(kernel_faults OBJECT faults.cpp)
target_link_libraries(kernel_faults PRIVATE rapt_internal)
rapt_add_test(faults_test faults_test.cpp $<TARGET_OBJECTS:kernel_faults>)

add_executable(compile_check cases.cpp main.cpp)
target_link_libraries(compile_check PRIVATE rapt rapt_internal kernel_faults CLI11::CLI11)

cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
function(rapt_add_compile_checks name nvrtc)
  add_test(NAME Kernels.hopper_${name} COMMAND compile_check)
  add_test(NAME Kernels.others_${name}
    COMMAND compile_check --cards sm_80,sm_86,sm_89,sm_100,sm_120)
  set_tests_properties(Kernels.hopper_${name} Kernels.others_${name} PROPERTIES
    PROCESSORS ${cores} ENVIRONMENT RAPT_NVRTC=${nvrtc})
endfunction()

# Each NVRTC among the interpreter's packages, or failing any, the one that Rapt finds by itself.
find_file(RAPT_NVRTC_13 nvidia/cu13/lib/libnvrtc.so.13 HINTS ${rapt_python_path} NO_DEFAULT_PATH)
find_file(RAPT_NVRTC_12 nvidia/cuda_nvrtc/lib/libnvrtc.so.12
  HINTS ${rapt_python_path} NO_DEFAULT_PATH)
foreach(major 12 13)
  if(RAPT_NVRTC_${major})
    rapt_add_compile_checks(cuda${major} ${RAPT_NVRTC_${major}})
  endif()
endforeach()
if(NOT RAPT_NVRTC_12 AND NOT RAPT_NVRTC_13)
  rapt_add_compile_checks(default "")
endif()
