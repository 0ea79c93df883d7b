cmake_minimum_required(VERSION 3.25.2)  # the first that asks nvcc for C++20
project(packattn LANGUAGES NONE)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)  # Run by hand, this rebuilds an editable install's module.
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/packattn)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(cmake/requirements.cmake)

include_directories(csrc)
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp)
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})
# Hides the static CUDA runtime's symbols, so that the module loads beside any torch.
target_link_options(_C PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

# CPU kernels

target_sources(_C PRIVATE csrc/cpu/attention.cpp csrc/cpu/intervals.cpp csrc/cpu/plan.cpp csrc/cpu/schedule.cpp)
target_sources(_C PRIVATE csrc/cpu/scratch.cpp csrc/cpu/threads.cpp csrc/cpu/linear/linear.cpp)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Clang's own OpenMP runtime is not the one that torch runs on.
  target_compile_options(_C PRIVATE -fopenmp)
  target_sources(_C PRIVATE cmake/clang_openmp.cpp)
  target_link_libraries(_C PRIVATE gomp)
else()
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
endif()

function(add_cpu_kernels name)
  add_library(${name} OBJECT csrc/cpu/kernels.cpp)
  if(NOT name MATCHES bf16)  # Linear attention's products are always float32.
    target_sources(${name} PRIVATE csrc/cpu/linear/kernels.cpp)
  endif()
  target_compile_definitions(${name} PRIVATE PACKATTN_ISA=${name} PACKATTN_KERNEL=run_${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_C PRIVATE ${name})
endfunction()

# Plainest first: of the standard library's inline functions, which every build emits, the linker keeps the first copy.
add_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_cpu_kernels(avx2 ${avx2})
  add_cpu_kernels(avx512 ${avx512})
  add_cpu_kernels(avx512_bf16 ${avx512} -mavx512bf16 -DPACKATTN_BF16_DOT)
endif()

# CUDA kernels, when setup.py found a compiler

if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/csrc/cuda/check_ptxas.cmake --)
  foreach(architecture 80 90a)
    string(REGEX REPLACE "a$" "" name "forward_sm${architecture}")
    add_library(${name} OBJECT csrc/cuda/${name}.cu)
    set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES ${architecture})
    target_compile_options(${name} PRIVATE -lineinfo --expt-relaxed-constexpr -Xptxas=-v)
    target_link_libraries(_C PRIVATE ${name})
  endforeach()
  # As the driver counts versions: 13000 for 13.0.
  string(REGEX REPLACE "^([0-9]+)\\.([0-9]+).*" "\\1 * 1000 + \\2 * 10" version ${CMAKE_CUDA_COMPILER_VERSION})
  math(EXPR version ${version})
  target_compile_definitions(_C PRIVATE PACKATTN_CUDA=${version})
endif()
