cmake_minimum_required(VERSION 3.18)
project(cov_kernels LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# NO_EXTRAS: link-time optimisation would mix code built for different instruction sets.
pybind11_add_module(_cpu NO_EXTRAS csrc/bindings.cpp csrc/program.cpp csrc/isa/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_cpu PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp csrc/isa/avx512_vnni.cpp)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI) # From GCC 11 and Clang 12.
  if(HAS_AVX_VNNI)
    target_sources(_cpu PRIVATE csrc/isa/avx_vnni.cpp)
    target_compile_definitions(_cpu PRIVATE COV_AVX_VNNI)
  endif()
endif()
target_compile_features(_cpu PRIVATE cxx_std_17)
# Kernels fuse multiplies and adds themselves, so that a row rounds alike in every tile shape.
target_compile_options(_cpu PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_link_libraries(_cpu PRIVATE Threads::Threads)

# With GCC the module shares torch's OpenMP threads. Other compilers would load a second, rival runtime.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP REQUIRED)
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

install(TARGETS _cpu DESTINATION cov_kernels)
