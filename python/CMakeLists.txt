find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB python_sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(kjit_python NOMINSIZE NB_SUPPRESS_WARNINGS ${python_sources})
target_compile_options(nanobind-static PRIVATE -w)
target_link_libraries(kjit_python PRIVATE kjit_commands kjit_objects)
target_link_options(kjit_python PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map")

# The build folder's `python` is an importable copy of the package.
set(package ${CMAKE_CURRENT_BINARY_DIR}/kjit)
set_target_properties(kjit_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} kjit/*.py)
foreach(module IN LISTS modules)
  configure_file(${module} ${module} COPYONLY)
endforeach()

if(SKBUILD)
  install(TARGETS kjit_python DESTINATION kjit)
endif()
if(KJIT_BUILD_TESTS)
  file(GLOB test_files CONFIGURE_DEPENDS tests/test_*.py)
  foreach(file IN LISTS test_files)
    string(REGEX REPLACE ".*/test_(.*)\\.py" "python/\\1" name ${file})
    add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest -q -p no:cacheprovider ${file})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "KJIT_TEST_CACHE=${KJIT_TEST_CACHE}" ENVIRONMENT_MODIFICATION
                         "PYTHONPATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR};PATH=path_list_append:${PROJECT_BINARY_DIR}")
  endforeach()
  set_tests_properties(python/process python/large_requests PROPERTIES RUN_SERIAL ON)  # they time how long other streams wait
endif()
