# Builds the library and the compile check of the sources in TREE, with this checkout's random calls.
cmake_minimum_required(VERSION 3.22)
project(compare LANGUAGES CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(RAPT_CUDA ON CACHE STRING "")

# The folders below declare tests too, which are not built here.
function(rapt_add_test name)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
endfunction()

find_package(Threads REQUIRED)
find_package(OpenMP QUIET COMPONENTS CXX)
add_subdirectory(${TREE} rapt)
include(../../tests/cpp/cuda/runtime/stand_ins.cmake)
add_subdirectory(../../tests/cpp/cuda/random_calls random_calls)
add_subdirectory(${TREE}/tests/cpp/cuda/compile_check kernels)
