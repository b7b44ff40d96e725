# Script: installs Rapt under SCRATCH, then builds and runs examples/cpp against that copy.
# Given OPTIONS, it first makes a build of its own with them; otherwise it installs BUILD.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY OUTPUT_VARIABLE output)
  set(output "${output}" PARENT_SCOPE)
endfunction()

set(prefix ${SCRATCH}/prefix)
set(example ${SCRATCH}/example)
file(REMOVE_RECURSE ${prefix} ${example})
if(OPTIONS)
  set(BUILD ${SCRATCH}/build)
  run(${CMAKE_COMMAND} -S ${SOURCE} -B ${BUILD} ${TOOLS} ${OPTIONS})
  run(${CMAKE_COMMAND} --build ${BUILD})
endif()
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${prefix})

file(COPY ${SOURCE}/examples/cpp/ DESTINATION ${example})
run(${CMAKE_COMMAND} -S ${example} -B ${example}/build ${TOOLS} -DCMAKE_PREFIX_PATH=${prefix})
run(${CMAKE_COMMAND} --build ${example}/build)
run(${example}/build/running_mean)
if(NOT output STREQUAL "2 3 4 5 \n")
  message(FATAL_ERROR "The example printed: ${output}")
endif()

if(EXPORTS)
  file(GLOB library ${prefix}/lib*/lib${EXPORTS}.so)
  run(nm --dynamic --defined-only --demangle ${library})
  string(REGEX REPLACE "[0-9a-f]+ . ([a-z ]+ for )?${EXPORTS}::[^\n]*\n" "" strays "${output}")
  if(strays OR NOT output MATCHES "typeinfo for ${EXPORTS}::Error")
    message(FATAL_ERROR "The library should export its API alone, but exports:\n${output}")
  endif()
endif()
