cmake_minimum_required(VERSION 3.22)
project(jax_gpumem LANGUAGES NONE)

# NVRTC reads these when a kernel is lowered.
install(DIRECTORY ffi/include ffi/kernels DESTINATION jax_gpumem/_ffi)

# The benchmark runs these.
install(DIRECTORY examples/models/ DESTINATION jax_gpumem/bench/_example_models
        FILES_MATCHING PATTERN "*.py" PATTERN "__pycache__" EXCLUDE)

# Without the launcher the package still installs, and runs everything on XLA.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(STATUS "Not building the launcher: JAX runs CUDA on Linux only.")
  return()
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "Not building the launcher: no C++ compiler. The CUDA kernels will not run.")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/tools/header_dirs.py"
  OUTPUT_VARIABLE header_dirs
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" header_dirs "${header_dirs}")

file(GLOB launcher_sources CONFIGURE_DEPENDS ffi/launcher/*.cc)
add_library(gpumem_launcher MODULE ${launcher_sources})
target_compile_features(gpumem_launcher PRIVATE cxx_std_20)
target_compile_options(gpumem_launcher PRIVATE -Wall -Wextra)
target_include_directories(gpumem_launcher SYSTEM PRIVATE ${header_dirs})
target_link_libraries(gpumem_launcher PRIVATE ${CMAKE_DL_LIBS})
# As one translation unit, it parses XLA's and the standard headers once.
set_target_properties(gpumem_launcher PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)
install(TARGETS gpumem_launcher LIBRARY DESTINATION jax_gpumem/_ffi)
