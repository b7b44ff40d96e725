# Script: writes OUTPUT, which defines `add_readers` for kernel_parameters.cpp from the signatures of
# the kernels under ROOT. It leaves out a kernel that defines its parameter's type itself.

set(text "")
file(GLOB_RECURSE headers RELATIVE ${ROOT} ${ROOT}/cuda/kernels/*.hpp ${ROOT}/cuda/*config.hpp)
foreach(header IN LISTS headers)
  string(APPEND text "#include \"${header}\"\n")
endforeach()

set(calls "")
file(GLOB_RECURSE sources RELATIVE ${ROOT} ${ROOT}/cuda/*.cu)
foreach(source IN LISTS sources)
  file(READ ${ROOT}/${source} code)
  string(REGEX MATCH "\nnamespace ([a-z0-9_:]+) {" found "${code}")
  set(space ${CMAKE_MATCH_1})
  string(REGEX MATCH "__grid_constant__[ \n]+([A-Za-z0-9_:]+)" found "${code}")
  set(type ${CMAKE_MATCH_1})
  if(found AND NOT code MATCHES "using ${type} =")
    string(MAKE_C_IDENTIFIER ${source} alias)
    string(APPEND text "namespace ${space} { using ${alias} = ${type}; }\n")
    string(APPEND calls "  random_calls::add_reader<${space}::${alias}>(\"${source}\");\n")
  endif()
endforeach()
file(WRITE ${OUTPUT} "${text}static void add_readers() {\n${calls}}\n")
