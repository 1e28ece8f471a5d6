# find_package, with the remedy in its error.
macro(kjit_require package debian_package)
  find_package(${package} QUIET)
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR "kjit needs ${package}. On Debian or Ubuntu: sudo apt-get install ${debian_package}")
  endif()
endmacro()

set(KJIT_FMT fmt::fmt)
set(pcre2_name pcre2-8)
if(KJIT_SELF_CONTAINED)
  set(KJIT_FMT fmt::fmt-header-only)
  set(pcre2_name libpcre2-8.a)
  set(OPENSSL_USE_STATIC_LIBS ON)
  add_link_options(-static-libstdc++ -static-libgcc)
endif()

find_package(Threads REQUIRED)
kjit_require(fmt libfmt-dev)
kjit_require(nlohmann_json nlohmann-json3-dev)
kjit_require(OpenSSL libssl-dev)
find_path(KJIT_PCRE2_INCLUDE_DIR pcre2.h)
find_library(KJIT_PCRE2_LIBRARY ${pcre2_name})
if(NOT KJIT_PCRE2_INCLUDE_DIR OR NOT KJIT_PCRE2_LIBRARY)
  message(FATAL_ERROR "kjit needs PCRE2. On Debian or Ubuntu: sudo apt-get install libpcre2-dev")
endif()

# Headers alone: the driver and NVRTC are loaded at run time.
find_path(KJIT_CUDA_INCLUDE_DIR nvrtc.h
          HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH ENV CONDA_PREFIX
          PATHS /usr/local/cuda /opt/cuda
          PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include)
if(NOT KJIT_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "kjit needs the headers of a CUDA toolkit, 12.4 or newer. Install one, or set CUDA_HOME")
endif()
