kjit_require(CLI11 libcli11-dev)

file(GLOB cli_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER cli_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(kjit_commands OBJECT ${cli_sources})
target_link_libraries(kjit_commands PUBLIC kjit_objects PRIVATE CLI11::CLI11)

add_executable(kjit_cli main.cpp)
target_link_libraries(kjit_cli PRIVATE kjit_commands kjit_objects)
set_target_properties(kjit_cli PROPERTIES OUTPUT_NAME kjit RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
