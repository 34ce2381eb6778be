# A user's project in one LANGUAGE, which builds the example MAIN against Weir got by ROUTE from WEIR.
cmake_minimum_required(VERSION 3.19)
project(Consumer LANGUAGES ${LANGUAGE})

function(describe_project result)
  get_property(text GLOBAL PROPERTY ENABLED_LANGUAGES)
  list(REMOVE_ITEM text NONE)
  foreach(name CMAKE_PROJECT_VERSION CMAKE_BUILD_TYPE CMAKE_C_FLAGS CMAKE_CXX_FLAGS CMAKE_INSTALL_PREFIX
      CMAKE_INSTALL_LIBDIR CMAKE_MODULE_PATH BUILD_SHARED_LIBS BUILD_TESTING)
    string(APPEND text " ${name}=${${name}}")
  endforeach()
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

describe_project(before)
if(ROUTE STREQUAL "find_package")
  find_package(Weir ${VERSION} REQUIRED PATHS "${WEIR}" NO_DEFAULT_PATH)
  # A project and one of its dependencies may both ask.
  find_package(Weir REQUIRED)
elseif(ROUTE STREQUAL "add_subdirectory")
  add_subdirectory("${WEIR}" weir EXCLUDE_FROM_ALL)
else()
  include(FetchContent)
  FetchContent_Declare(Weir GIT_REPOSITORY "file://${WEIR}" GIT_TAG main)
  FetchContent_MakeAvailable(Weir)
endif()
describe_project(after)
if(NOT before STREQUAL after)
  message(FATAL_ERROR "Weir changed its parent from\n${before}\nto\n${after}")
endif()

# Mooncake's own target has this name, so it must be free.
add_library(transfer_engine INTERFACE)

add_compile_options(-Wall -Wextra -Werror)
add_executable(shared "${MAIN}")
target_link_libraries(shared PRIVATE Weir::transfer_engine)
add_executable(static "${MAIN}")
target_link_libraries(static PRIVATE Weir::transfer_engine_static)
set_source_files_properties(version.c PROPERTIES LANGUAGE ${LANGUAGE})
add_executable(version version.c)
target_link_libraries(version PRIVATE Weir::weir)
