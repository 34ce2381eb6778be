# Projects that were written for Mooncake and never name a Weir:: target.
cmake_minimum_required(VERSION 3.19)
project(Standalone CXX)
set(CMAKE_CXX_STANDARD 20)
add_compile_options(-Wall -Wextra -Werror)

if(ROUTE STREQUAL "find_library")
  # As TensorRT-LLM looks for it.
  find_library(engine transfer_engine PATHS "${MOONCAKE_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
  find_path(headers transfer_engine_c.h PATHS "${MOONCAKE_ROOT}/include" NO_DEFAULT_PATH REQUIRED)
  include_directories("${headers}")
else()
  if(TAKEN)
    add_library(transfer_engine INTERFACE)
  endif()
  # A project and one of its dependencies may both ask.
  find_package(Weir REQUIRED COMPONENTS ${COMPONENT} OPTIONAL_COMPONENTS absent PATHS "${MOONCAKE_ROOT}" NO_DEFAULT_PATH)
  find_package(Weir REQUIRED COMPONENTS ${COMPONENT})
  if(NOT Weir_transfer_engine_FOUND OR Weir_absent_FOUND)
    message(FATAL_ERROR "A component's _FOUND variable is wrong.")
  endif()
  set(engine transfer_engine)
endif()

# A shared library, because that is where the bridge's symbols could leak.
add_library(peer SHARED peer.cpp)
target_link_libraries(peer PUBLIC ${engine})
add_executable(standalone main.cpp)
target_link_libraries(standalone PRIVATE peer)
