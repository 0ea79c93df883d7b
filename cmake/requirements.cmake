# Finds what every build needs, and says in one message what to install.

function(require found what)
  if(NOT ${found})
    message(FATAL_ERROR "packattn needs ${what}")
  endif()
endfunction()

set(compiler "GCC 11 or Clang 14, or later: install it (`apt install g++`, `dnf install gcc-c++`) and name it in CXX")
include(CheckLanguage)
check_language(CXX)
require(CMAKE_CXX_COMPILER "a C++ compiler, ${compiler}.")
enable_language(CXX)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
try_compile(new_enough ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_LIST_DIR}/probe.cpp)
unset(CMAKE_TRY_COMPILE_TARGET_TYPE)
require(new_enough "${compiler}. ${CMAKE_CXX_COMPILER} ${CMAKE_CXX_COMPILER_VERSION} lacks C++20 or AVX-512 BF16.")
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION MATCHES "^16\\.")
  message(FATAL_ERROR "packattn needs another compiler than Clang 16, which crashes on bfloat16 vectors: set CXX=g++.")
endif()

find_package(OpenMP QUIET)
require(OpenMP_CXX_FOUND "OpenMP, which ${CMAKE_CXX_COMPILER} lacks: set CXX=g++, or `apt install libomp-dev` for Clang.")

find_package(Python QUIET COMPONENTS Interpreter Development.Module)
require(Python_FOUND "Python's headers: `apt install python3-dev` or `dnf install python3-devel`.")

find_package(pybind11 CONFIG QUIET HINTS ${Python_SITELIB})
require(pybind11_FOUND "pybind11: `pip install pybind11`.")
