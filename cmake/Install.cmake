# The install rules. The folders are fixed, not GNUInstallDirs': programs built for Mooncake look in lib/.

weir_manifest_value(version weir_version)
set(package_dir "${PROJECT_BINARY_DIR}/package")

include(CMakePackageConfigHelpers)
configure_file(cmake/WeirConfig.cmake.in "${package_dir}/WeirConfig.cmake" @ONLY)
# Before 1.0, a minor release may break callers.
write_basic_package_version_file("${package_dir}/WeirConfigVersion.cmake"
  VERSION "${weir_version}" COMPATIBILITY SameMinorVersion)

list(JOIN weir_system_libraries " " system_libraries)
function(weir_install_pc name libs)
  configure_file(cmake/weir.pc.in "${package_dir}/${name}.pc" @ONLY)
  install(FILES "${package_dir}/${name}.pc" DESTINATION lib/pkgconfig)
endfunction()
weir_install_pc(weir -ltransfer_engine)
# A file of its own, because the linker prefers the shared library whatever `pkg-config --static` says.
weir_install_pc(weir-static "-l:libtransfer_engine.a ${system_libraries}")

install(FILES ${weir_libraries} "${weir_lib_dir}/libweir.so" DESTINATION lib)
install(FILES include/transfer_engine_c.h include/weir.h DESTINATION include)
install(FILES LICENSE DESTINATION share/licenses/weir)
install(FILES "${package_dir}/WeirConfig.cmake" "${package_dir}/WeirConfigVersion.cmake" cmake/WeirTargets.cmake
  DESTINATION lib/cmake/Weir)
