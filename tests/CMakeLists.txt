kjit_require(doctest doctest-dev)
include(${doctest_DIR}/doctest.cmake)

file(GLOB test_sources CONFIGURE_DEPENDS support/*.cpp unit/*.cpp compile/*.cpp gpu/*.cpp)
add_executable(kjit_tests ${test_sources})
target_include_directories(kjit_tests PRIVATE .)
target_link_libraries(kjit_tests PRIVATE kjit_objects doctest::doctest)
target_compile_options(kjit_tests PRIVATE -O1)  # doctest's macros are slow to optimise
target_precompile_headers(kjit_tests PRIVATE support/support.hpp)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

# The tests find the command and their fixtures beside themselves.
set_target_properties(kjit_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(kjit_tests kjit_cli)

file(COPY fixtures DESTINATION ${PROJECT_BINARY_DIR})

if(KJIT_INSTALL)
  add_test(NAME "installed package" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/packaging/installed ${PROJECT_BINARY_DIR})
endif()

# Tests that time the GPU must have it to themselves.
set(skipped SKIP_REGULAR_EXPRESSION "test cases: +0 ")
doctest_discover_tests(kjit_tests ADD_LABELS 1 TEST_SPEC --source-file-exclude=*tuner_test* PROPERTIES ${skipped})
doctest_discover_tests(kjit_tests ADD_LABELS 1 TEST_SPEC --source-file=*tuner_test* PROPERTIES ${skipped} RUN_SERIAL ON)
