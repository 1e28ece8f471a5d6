file(GLOB examples CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE kjit::kjit)
  add_test(NAME "example ${name}" COMMAND ${name})
  set_tests_properties("example ${name}" PROPERTIES ENVIRONMENT KJIT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache
                       SKIP_REGULAR_EXPRESSION "no NVIDIA driver;no usable GPU;usage:")
endforeach()
