find_package(CLI11 2.1 REQUIRED)

add_executable(rapt-attention array.cpp batch.cpp main.cpp memory.cpp reference.cpp)
target_compile_options(rapt-attention PRIVATE -Wall -Wextra -Wno-unknown-pragmas)
target_link_libraries(rapt-attention PRIVATE
  rapt::rapt CLI11::CLI11 $<$<BOOL:${RAPT_WITH_OPENMP}>:OpenMP::OpenMP_CXX>)

# The library allocates no GPU memory, so a program that calls it needs the CUDA runtime.
find_package(CUDAToolkit QUIET)
if(RAPT_WITH_CUDA AND TARGET CUDA::cudart_static)
  target_link_libraries(rapt-attention PRIVATE CUDA::cudart_static)
  target_compile_definitions(rapt-attention PRIVATE WITH_CUDA_RUNTIME)
else()
  message(STATUS "rapt-attention will run on the CPU only: a GPU needs the CUDA toolkit")
endif()

file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(rapt-attention PROPERTIES INSTALL_RPATH $ORIGIN/${to_libraries})
install(TARGETS rapt-attention)
