# A user's project. It takes kjit from KJIT_GIT_URL if that is set, and otherwise from an install.
cmake_minimum_required(VERSION 3.22)
project(consumer CXX)

if(KJIT_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(kjit GIT_REPOSITORY ${KJIT_GIT_URL} GIT_TAG ${KJIT_GIT_TAG})
  FetchContent_MakeAvailable(kjit)
else()
  find_package(kjit 0.1 REQUIRED)
endif()

add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE kjit::kjit kjit::quant)
