if(BUILD_SHARED_LIBS)
  message(FATAL_ERROR "RAPT_TESTS needs a static library, since the tests call hidden functions")
endif()
find_package(GTest REQUIRED)
include(GoogleTest)

# Test code takes far longer to compile than to run.
add_compile_options($<$<CONFIG:Release>:-O1>)

function(rapt_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE rapt rapt_internal GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

# One program for each *_test.cpp. Those in cuda/ test the GPU back end's host code.
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
if(RAPT_WITH_CUDA)
  file(GLOB cuda_tests CONFIGURE_DEPENDS cuda/*_test.cpp)
  list(APPEND tests ${cuda_tests})
  add_subdirectory(cuda/compile_check)
  add_subdirectory(cuda/random_calls)
  add_subdirectory(cuda/runtime)
endif()
foreach(source IN LISTS tests)
  cmake_path(GET source STEM name)
  rapt_add_test(${name} ${source})
endforeach()

if(RAPT_PROGRAMS)
  add_subdirectory(program)
endif()

function(rapt_add_install_test name options exports)
  add_test(NAME Install.${name} COMMAND ${CMAKE_COMMAND}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
    -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/install/${name}
    "-DTOOLS=-G${CMAKE_GENERATOR};-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
    "-DOPTIONS=${options}" -DEXPORTS=${exports} -P ${CMAKE_CURRENT_SOURCE_DIR}/install_test.cmake)
endfunction()
rapt_add_install_test(this_build "" "")
# Every build option at the setting that the main build does not use.
set(options -DBUILD_SHARED_LIBS=ON -DRAPT_CUDA=OFF -DRAPT_OPENMP=OFF -DRAPT_NAMESPACE=renamed
  -DCMAKE_BUILD_TYPE=None)
rapt_add_install_test(shared_minimal_renamed "${options}" renamed)
set_tests_properties(Install.shared_minimal_renamed PROPERTIES LABELS builds)

foreach(isa avx2 avx512 avx512_bf16)
  if(TARGET rapt_${isa})
    add_test(NAME KernelSymbols.${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
      "-DOBJECTS=$<TARGET_OBJECTS:rapt_${isa}>"
      -P ${CMAKE_CURRENT_SOURCE_DIR}/kernel_symbols_test.cmake)
  endif()
endforeach()
