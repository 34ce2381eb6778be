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

# For projects that link the bare name. It is opt-in, because a vendored Mooncake has a target of that name.
function(_weir_add_bare_target problem)
  set(${problem} "" PARENT_SCOPE)
  if(NOT TARGET transfer_engine)
    add_library(transfer_engine INTERFACE IMPORTED)
    set_property(TARGET transfer_engine PROPERTY INTERFACE_LINK_LIBRARIES Weir::transfer_engine)
  endif()
  get_target_property(libraries transfer_engine INTERFACE_LINK_LIBRARIES)
  if(NOT libraries STREQUAL "Weir::transfer_engine")
    set(${problem} "This project already has a target named transfer_engine. If it is Mooncake's, \
drop the component and call weir_replace_transfer_engine()." PARENT_SCOPE)
  endif()
endfunction()
