# libllm_datadist.so, the shim that Mooncake's Ascend build loads. See docs/ascend.md.
# It lives in a folder of its own, so that it hides the vendor's library only from those who ask.

set(weir_ascend_dir "${weir_lib_dir}/weir/ascend")

# A parent project keeps the languages that it chose.
if(weir_top_level)
  include(CheckLanguage)
  check_language(CXX)
  if(CMAKE_CXX_COMPILER)
    enable_language(CXX)
  endif()
endif()

if(CMAKE_CXX_COMPILER_LOADED AND (weir_top_level OR WEIR_INSTALL))
  set(source_dir "${PROJECT_SOURCE_DIR}/src/cxx/adxl")
  add_library(weir_adxl SHARED
    "${source_dir}/ascend_string.cpp" "${source_dir}/exports.cpp" "${source_dir}/vendor.cpp")
  target_compile_features(weir_adxl PRIVATE cxx_std_17)
  target_compile_options(weir_adxl PRIVATE -Wall -Wextra $<$<CONFIG:>:-O2>)
  target_link_libraries(weir_adxl PRIVATE Weir::weir ${CMAKE_DL_LIBS} -lpthread)
  # Weir's threads call into it in guard mode, and may outlive a dlclose.
  target_link_options(weir_adxl PRIVATE
    "LINKER:--version-script=${source_dir}/exports.map" LINKER:--no-undefined,-z,nodelete,-z,relro,-z,now)
  set_target_properties(weir_adxl PROPERTIES
    OUTPUT_NAME llm_datadist
    LIBRARY_OUTPUT_DIRECTORY "${weir_ascend_dir}"
    CXX_VISIBILITY_PRESET hidden
    LINK_DEPENDS "${source_dir}/exports.map"
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$ORIGIN/../..")
  if(WEIR_INSTALL)
    install(TARGETS weir_adxl LIBRARY DESTINATION lib/weir/ascend)
  endif()
elseif(weir_top_level OR WEIR_INSTALL)
  message(STATUS "Weir: leaving out libllm_datadist.so, which needs C++ to be enabled")
endif()

if(WEIR_INSTALL)
  install(DIRECTORY include/hixl DESTINATION include)
  # To go ahead of CANN's in a Mooncake build, where Weir's other headers would hide Mooncake's own.
  install(DIRECTORY include/hixl DESTINATION lib/weir/ascend/include)
  # For TENT, which links cann_hixl. Only a linker looks for this name: as a .so it would also hide the
  # vendor's own from the vendor's libraries in guard mode.
  file(MAKE_DIRECTORY "${weir_ascend_dir}")
  file(CREATE_LINK ../../libweir.so.0 "${weir_ascend_dir}/libcann_hixl.a" SYMBOLIC)
  install(FILES "${weir_ascend_dir}/libcann_hixl.a" DESTINATION lib/weir/ascend)
endif()
