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
  # The licences of what is linked in, where the system has them.
  foreach(package fmt pcre2 ssl)
    install(FILES /usr/share/doc/lib${package}-dev/copyright DESTINATION kjit/licences RENAME ${package} OPTIONAL)
  endforeach()
endif()
if(KJIT_BUILD_TESTS)
  function(add_pytest name)
    add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest -q -p no:cacheprovider --durations=20 ${ARGN} ${CMAKE_CURRENT_SOURCE_DIR}/tests)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${KJIT_TEST_ENVIRONMENT};OMP_NUM_THREADS=1" TIMEOUT 3000 ENVIRONMENT_MODIFICATION
                         "PYTHONPATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR};PATH=path_list_append:${PROJECT_BINARY_DIR}")
  endfunction()
  add_pytest(python/quiet_host -m quiet_host --numprocesses=auto --dist=worksteal)
  add_pytest(python/quiet_gpu -m quiet_gpu)
  add_pytest(python -m "not quiet_host and not quiet_gpu" --numprocesses=auto --dist=worksteal)
  set_tests_properties(python/quiet_gpu PROPERTIES RESOURCE_LOCK gpu)
  set_tests_properties(python PROPERTIES DEPENDS "${KJIT_QUIET_TESTS}" COST 200 PROCESSORS 2)
endif()
