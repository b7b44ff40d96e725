find_package(CLI11 2.1 REQUIRED)

add_library(kernel_faults OBJECT faults.cpp)
target_link_libraries(kernel_faults PRIVATE rapt_internal)
rapt_add_test(faults_test faults_test.cpp $<TARGET_OBJECTS:kernel_faults>)

add_library(kernel_cases OBJECT cases.cpp)
target_link_libraries(kernel_cases PRIVATE rapt_internal)
rapt_add_test(attention_plan_test attention_plan_test.cpp $<TARGET_OBJECTS:kernel_cases>)
rapt_add_test(short_plan_test short_plan_test.cpp $<TARGET_OBJECTS:kernel_cases>)
rapt_add_test(decode_plan_test decode_plan_test.cpp $<TARGET_OBJECTS:kernel_cases>)
rapt_add_test(serving_plan_test serving_plan_test.cpp $<TARGET_OBJECTS:kernel_cases>)
rapt_add_test(wide_plan_test wide_plan_test.cpp $<TARGET_OBJECTS:kernel_cases>)

add_executable(compile_check main.cpp)
target_link_libraries(compile_check
  PRIVATE rapt rapt_internal kernel_cases kernel_faults CLI11::CLI11)

set(RAPT_SECOND_NVRTC "" CACHE FILEPATH "Another libnvrtc.so for the compile check, up to Hopper")
set(RAPT_BLACKWELL_NVRTC "" CACHE FILEPATH "Another libnvrtc.so for the compile check of Blackwell")

cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
function(rapt_add_compile_check name)
  add_test(NAME Kernels.${name} COMMAND compile_check ${ARGN})
  set_tests_properties(Kernels.${name} PROPERTIES PROCESSORS ${cores})
endfunction()

rapt_add_compile_check(long_score_mod --allow-spills
  "score_mod long d=64" "score_mod long d=520" "score_mod long inference q=1 k=8192")

# Registers are budgeted for Hopper under one compiler. Elsewhere a spill is counted, not fatal.
set(other_cards sm_80,sm_86,sm_89,sm_100,sm_120)
rapt_add_compile_check(hopper)
rapt_add_compile_check(hopper_sample --every 25)
rapt_add_compile_check(other_cards --allow-spills --every 34 --cards ${other_cards})
set_tests_properties(Kernels.hopper Kernels.other_cards PROPERTIES LABELS builds)

function(rapt_add_other_compiler name library cards)
  if(library)
    rapt_add_compile_check(${name} --allow-spills --every 50 --cards ${cards})
    set_tests_properties(Kernels.${name} PROPERTIES ENVIRONMENT RAPT_NVRTC=${library} LABELS builds)
  endif()
endfunction()
rapt_add_other_compiler(second_nvrtc "${RAPT_SECOND_NVRTC}" sm_90a,sm_80,sm_86,sm_89)
rapt_add_other_compiler(blackwell_nvrtc "${RAPT_BLACKWELL_NVRTC}" sm_100,sm_120)
