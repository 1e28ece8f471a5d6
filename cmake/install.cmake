include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kjit)

install(TARGETS kjit kjit_quant EXPORT kjit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/kjit TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
if(KJIT_BUILD_CLI)
  install(TARGETS kjit_cli)
endif()

# The headers and the link line need no other package, so the exported target is the whole config.
install(EXPORT kjit NAMESPACE kjit:: FILE kjitConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kjitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kjitConfigVersion.cmake DESTINATION ${package_dir})

# Relative to the .pc file, so that the prefix can be chosen late or moved.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/kjit.pc.in kjit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kjit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
