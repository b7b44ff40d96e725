# Finds what the build needs, and sets RAPT_WITH_CUDA and RAPT_WITH_OPENMP.

find_package(Threads REQUIRED)

# Settles an ON, OFF or AUTO option against whether its dependency was found.
function(rapt_settle feature found remedy)
  string(TOUPPER "${RAPT_${feature}}" wanted)
  if(wanted AND found)
    set(enabled ON)
  elseif(wanted AND NOT wanted STREQUAL "AUTO")
    message(FATAL_ERROR "RAPT_${feature} is ${wanted}, but ${remedy}")
  else()
    set(enabled OFF)
  endif()
  message(STATUS "Rapt with ${feature}: ${enabled}")
  set(RAPT_WITH_${feature} ${enabled} PARENT_SCOPE)
endfunction()

find_package(OpenMP QUIET COMPONENTS CXX)
rapt_settle(OPENMP "${OpenMP_CXX_FOUND}" "the compiler has no OpenMP")

# Wheels supply headers too, so the interpreter's search path joins the places to look.
set(rapt_python_path "")
if(RAPT_PYTHON)
  find_package(Python 3.10 REQUIRED
    COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE rapt_python_path COMMAND_ERROR_IS_FATAL ANY)
endif()

# Only two headers are needed: the driver and NVRTC themselves are opened at run time.
set(cuda_search
  HINTS ${rapt_python_path} ${CUDAToolkit_ROOT} ENV CUDA_HOME
  PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_runtime/include nvidia/cuda_nvrtc/include include)
find_path(RAPT_CUDA_INCLUDE_DIR cuda.h ${cuda_search})
find_path(RAPT_NVRTC_INCLUDE_DIR nvrtc.h ${cuda_search})
set(cuda_found OFF)
if(RAPT_CUDA_INCLUDE_DIR AND RAPT_NVRTC_INCLUDE_DIR)
  set(cuda_found ON)
endif()
rapt_settle(CUDA ${cuda_found} "cuda.h or nvrtc.h is missing: set CUDA_HOME to a CUDA toolkit")
