option(RAPT_EMULATE_AVX512 "For tests: run the AVX-512 kernels' tiles and rounding on AVX2" OFF)

# Scheduling is compiled once, for the baseline; kernels/ is compiled for each instruction set.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)
target_sources(rapt PRIVATE ${sources})

# The linker keeps one copy of an inline function, so no copy built for a wide instruction set may
# reach a narrower caller. Kernels live in a namespace named after their set, and are optimised in
# every build type, so that what they use from outside it is inlined. A test checks the objects.
function(rapt_add_kernels isa intrinsic_bits)
  add_library(rapt_${isa} OBJECT ${kernels})
  target_link_libraries(rapt_${isa} PRIVATE rapt_internal)
  target_compile_definitions(rapt_${isa} PRIVATE RAPT_ISA=${isa} RAPT_X86_BITS=${intrinsic_bits})
  target_compile_options(rapt_${isa} PRIVATE -O3 -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(rapt PRIVATE $<TARGET_OBJECTS:rapt_${isa}>)
endfunction()

rapt_add_kernels(generic 0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  rapt_add_kernels(avx2 256 ${avx2})
  if(RAPT_EMULATE_AVX512)
    set_source_files_properties(isa.cpp TARGET_DIRECTORY rapt
      PROPERTIES COMPILE_DEFINITIONS RAPT_EMULATE_AVX512)
    rapt_add_kernels(avx512 0 ${avx2} -Wno-psabi)
    rapt_add_kernels(avx512_bf16 0 ${avx2} -Wno-psabi)
  else()
    rapt_add_kernels(avx512 512 ${avx512})
    rapt_add_kernels(avx512_bf16 512 ${avx512} -mavx512bf16)
  endif()
endif()
