kjit_require(CLI11 libcli11-dev)

file(GLOB cli_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER cli_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(kjit_commands OBJECT ${cli_sources})
target_link_libraries(kjit_commands PUBLIC kjit_objects PRIVATE CLI11::CLI11)
target_precompile_headers(kjit_commands REUSE_FROM kjit_objects)

add_executable(kjit_cli main.cpp)
target_link_libraries(kjit_cli PRIVATE kjit_commands kjit_objects)
set_target_properties(kjit_cli PROPERTIES OUTPUT_NAME kjit RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# A corpus records the commit that built it.
set(git_sha unknown)
if(EXISTS ${PROJECT_SOURCE_DIR}/.git)
  execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE head ERROR_QUIET)
  if(head MATCHES "^([0-9a-f]+)\n")
    set(git_sha ${CMAKE_MATCH_1})
  endif()
  file(GLOB head_log ${PROJECT_SOURCE_DIR}/.git/logs/HEAD)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${head_log})
endif()
set_source_files_properties(corpus.cpp PROPERTIES COMPILE_DEFINITIONS KJIT_GIT_SHA="${git_sha}")
