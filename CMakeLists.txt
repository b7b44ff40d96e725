cmake_minimum_required(VERSION 3.22)
project(rapt VERSION 0.2.1 DESCRIPTION "Fused attention, softmax and layer norm" LANGUAGES CXX)

option(RAPT_PYTHON "Build the Python extension" OFF)
option(RAPT_PROGRAMS "Build the command-line program (needs CLI11)" OFF)
option(RAPT_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
set(RAPT_CUDA AUTO CACHE STRING "GPU support: ON, OFF, or AUTO for whether CUDA's headers exist")
set(RAPT_OPENMP AUTO CACHE STRING "CPU threads: ON, OFF, or AUTO for whether OpenMP exists")
set(RAPT_NAMESPACE rapt CACHE STRING "The library's C++ namespace")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

# What every translation unit of this project is compiled with. Users of the library see none of it.
add_library(rapt_internal INTERFACE)
target_include_directories(rapt_internal INTERFACE include src)
target_compile_options(rapt_internal INTERFACE -Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas)
target_compile_definitions(rapt_internal INTERFACE
  RAPT_WITH_CUDA=$<BOOL:${RAPT_WITH_CUDA}> RAPT_VERSION="${PROJECT_VERSION}")
if(RAPT_WITH_OPENMP)
  target_link_libraries(rapt_internal INTERFACE OpenMP::OpenMP_CXX)
endif()

add_library(rapt)
add_library(rapt::rapt ALIAS rapt)
target_compile_features(rapt PUBLIC cxx_std_20)
target_include_directories(rapt PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(rapt PRIVATE
  $<BUILD_INTERFACE:rapt_internal> Threads::Threads
  $<$<BOOL:${RAPT_WITH_OPENMP}>:OpenMP::OpenMP_CXX>)
set_target_properties(rapt PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(NOT RAPT_NAMESPACE STREQUAL "rapt")
  target_compile_definitions(rapt PUBLIC rapt=${RAPT_NAMESPACE})
  target_compile_definitions(rapt_internal INTERFACE rapt=${RAPT_NAMESPACE})
  set_target_properties(rapt PROPERTIES OUTPUT_NAME ${RAPT_NAMESPACE})
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/core/*.cpp src/score/*.cpp)
target_sources(rapt PRIVATE ${sources})
add_subdirectory(src/cpu)
if(RAPT_WITH_CUDA)
  add_subdirectory(src/cuda)
endif()

if(BUILD_SHARED_LIBS)
  configure_file(cmake/exports.map.in exports.map @ONLY)
  target_link_options(rapt PRIVATE
    LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map LINKER:--no-undefined)
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()

if(RAPT_PROGRAMS)
  add_subdirectory(programs)
endif()
if(RAPT_PYTHON)
  add_subdirectory(python)
endif()
if(RAPT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
