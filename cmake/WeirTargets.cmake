# Defines the Weir:: targets, for the installed package and for add_subdirectory alike.
# Further arguments go to add_library.
function(_weir_import_targets lib_dir include_dir system_libraries)
  add_library(Weir::transfer_engine SHARED IMPORTED ${ARGN})
  set_target_properties(Weir::transfer_engine PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/libtransfer_engine.so"
    IMPORTED_SONAME libtransfer_engine.so)

  add_library(Weir::transfer_engine_static STATIC IMPORTED ${ARGN})
  set_target_properties(Weir::transfer_engine_static PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/libtransfer_engine.a"
    INTERFACE_LINK_LIBRARIES "${system_libraries}")

  add_library(Weir::weir SHARED IMPORTED ${ARGN})
  set_target_properties(Weir::weir PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/libweir.so.0"
    IMPORTED_SONAME libweir.so.0)

  set_target_properties(Weir::transfer_engine Weir::transfer_engine_static Weir::weir PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")

  # hixl/hixl.h is all inline.
  add_library(Weir::hixl INTERFACE IMPORTED ${ARGN})
  set_target_properties(Weir::hixl PROPERTIES INTERFACE_LINK_LIBRARIES Weir::weir)
endfunction()
