# Fails if the kernels of instruction set ISA offer the linker code that others might call: a weak
# function that is neither in their own namespace nor a template over their own types.
execute_process(COMMAND ${NM} --demangle --defined-only ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " W [^\n]*" shared "${symbols}")
if(NOT shared)
  message(FATAL_ERROR "${NM} shows no weak function at all in ${OBJECTS}")
endif()
list(FILTER shared EXCLUDE REGEX "::cpu::${ISA}::|__clang_call_terminate")
if(shared)
  list(JOIN shared "\n" shared)
  message(FATAL_ERROR "These were compiled for ${ISA}, but may be called on any CPU:\n${shared}")
endif()
