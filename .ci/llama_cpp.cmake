# Makes the tests' build of llama-cpp-python take half the time. ggml's kernels are compiled as usual.

# Only llama.cpp's programs use this library.
set(LLAMA_BUILD_COMMON OFF)

if(PROJECT_NAME STREQUAL "llama.cpp")
  # Most of libllama describes other architectures.
  cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)

  # llama.cpp's AMX kernels die of an illegal instruction on some virtual machines.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mno-amx-int8 KNOWS_AMX)
  if(KNOWS_AMX)
    add_compile_options(-mno-amx-int8)
  endif()
endif()
