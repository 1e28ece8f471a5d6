cmake_minimum_required(VERSION 3.22)
project(kjit VERSION 0.1.0 DESCRIPTION "GPU kernels for LLM inference, compiled at run time" LANGUAGES CXX)

option(KJIT_BUILD_CLI "Build the kjit command" ${PROJECT_IS_TOP_LEVEL})
option(KJIT_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(KJIT_BUILD_PYTHON "Build the Python module" OFF)
option(KJIT_SELF_CONTAINED "Link all but the C library statically, as a wheel does" OFF)
option(KJIT_INSTALL "Install the C++ package" ${PROJECT_IS_TOP_LEVEL})
option(KJIT_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  add_compile_options(-O2)  # inside a project that chose no build type, launches must still be quick
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ${PROJECT_IS_TOP_LEVEL})
# g++ 12 sees uninitialised members in nested braced lists where there are none.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
                    $<$<BOOL:${KJIT_WARNINGS_AS_ERRORS}>:-Werror>)

include(cmake/dependencies.cmake)

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels_src/*)
add_custom_command(
  OUTPUT embedded_files.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/kernels_src -DOUTPUT=embedded_files.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_files} cmake/embed_kernels.cmake
  COMMENT "Embedding kernel sources"
  VERBATIM)

# The library with its internals in reach, for the CLI and the tests. Users link the shared one.
file(GLOB library_sources CONFIGURE_DEPENDS
     lib/core/*.cpp lib/jit/*.cpp lib/driver/*.cpp lib/runtime/*.cpp lib/ops/*.cpp lib/ops/*/*.cpp
     lib/model/*.cpp lib/model/*/*.cpp lib/kv_cache/*.cpp lib/engine/*.cpp lib/engine/*/*.cpp lib/generate/*.cpp
     lib/generate/*/*.cpp lib/eval/*.cpp lib/quant/*.cpp lib/registry/*.cpp lib/c/*.cpp)
add_library(kjit_objects OBJECT ${library_sources} embedded_files.cpp)
target_include_directories(kjit_objects PUBLIC include lib .)
target_include_directories(kjit_objects SYSTEM PUBLIC ${KJIT_CUDA_INCLUDE_DIR})
target_link_libraries(kjit_objects PUBLIC ${KJIT_FMT} OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS} ${KJIT_PCRE2_LIBRARY}
                      PRIVATE nlohmann_json::nlohmann_json)
target_include_directories(kjit_objects SYSTEM PRIVATE ${KJIT_PCRE2_INCLUDE_DIR})
target_precompile_headers(kjit_objects PRIVATE lib/core/precompiled.hpp)
# With CMAKE_UNITY_BUILD, a folder is one unit, unless its files give their own helpers the same names.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set_target_properties(kjit_objects PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS library_sources)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR}/lib ${source})
  cmake_path(GET path PARENT_PATH folder)
  if(NOT folder MATCHES "^(c|ops/.*|model/families)$")
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endif()
endforeach()
set_source_files_properties(lib/core/version.cpp PROPERTIES COMPILE_DEFINITIONS KJIT_VERSION="${PROJECT_VERSION}")

add_library(kjit SHARED)
add_library(kjit::kjit ALIAS kjit)
target_link_libraries(kjit PRIVATE kjit_objects)
target_include_directories(kjit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(kjit PUBLIC cxx_std_20)
# Compatibility is promised for source, so each minor release has a binary interface of its own.
set_target_properties(kjit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_options(kjit PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")

# GPTQ is in libkjit too. It is optional at run time, when it loads cuBLAS and cuSOLVER.
add_library(kjit_quant INTERFACE)
add_library(kjit::quant ALIAS kjit_quant)
target_link_libraries(kjit_quant INTERFACE kjit)
set_target_properties(kjit_quant PROPERTIES EXPORT_NAME quant)

if(KJIT_BUILD_CLI OR KJIT_BUILD_TESTS OR KJIT_BUILD_PYTHON)
  add_subdirectory(lib/cli)
endif()
if(KJIT_INSTALL)
  include(cmake/install.cmake)
endif()
if(KJIT_BUILD_TESTS)
  set(KJIT_TEST_CACHE ${PROJECT_BINARY_DIR}/test-cache CACHE PATH "The kernel cache that the tests share")
  set(KJIT_TEST_ENVIRONMENT KJIT_TEST_CACHE=${KJIT_TEST_CACHE} KJIT_CACHE_SIZE=4G)  # so that no kernel is evicted
  # These time the machine or fill its GPU, so all others wait for them.
  set(KJIT_QUIET_TESTS gpu/memory gpu/tuner python/quiet_gpu python/quiet_host)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
if(KJIT_BUILD_PYTHON)
  add_subdirectory(python)
endif()
