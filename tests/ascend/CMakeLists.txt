# The doubles, and the cases for each face, as a user's project against an installed Weir.
cmake_minimum_required(VERSION 3.19)
project(WeirAscendTests LANGUAGES CXX)

find_package(Weir REQUIRED PATHS "${WEIR}" NO_DEFAULT_PATH)
find_package(Threads REQUIRED)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror -pedantic)
link_libraries(Threads::Threads)

add_library(ascendcl SHARED acl_double.cpp)
target_compile_options(ascendcl PRIVATE -O1)
add_library(metadef SHARED metadef_double.cpp)
add_library(vendor SHARED vendor_double.cpp)
target_link_libraries(vendor PRIVATE ascendcl metadef)
set_target_properties(vendor PROPERTIES OUTPUT_NAME llm_datadist LIBRARY_OUTPUT_DIRECTORY vendor)

function(add_face name)
  list(TRANSFORM ARGN REPLACE ".+" "faces/\\0.cpp" OUTPUT_VARIABLE sources)
  add_executable(${name} faces/main.cpp faces/nodes.cpp ${sources})
  target_link_libraries(${name} PRIVATE ascendcl)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
endfunction()

add_face(adxl moves faults calls statics guard)
target_compile_definitions(adxl PRIVATE "VENDOR_DOUBLE=\"$<TARGET_FILE:vendor>\"")
target_link_libraries(adxl PRIVATE "${WEIR}/lib/weir/ascend/libllm_datadist.so" metadef Weir::weir ${CMAKE_DL_LIBS})

add_face(hixl moves faults calls)
target_compile_definitions(hixl PRIVATE FACE_HIXL)
target_link_libraries(hixl PRIVATE Weir::hixl)

# As TENT builds: with CANN's headers, and by the library's bare name.
add_face(hixl-with-cann calls)
target_compile_definitions(hixl-with-cann PRIVATE FACE_HIXL)
target_include_directories(hixl-with-cann PRIVATE cann "${WEIR}/include")
target_link_directories(hixl-with-cann PRIVATE "${WEIR}/lib/weir/ascend" "${WEIR}/lib")
target_link_libraries(hixl-with-cann PRIVATE cann_hixl metadef)
set_target_properties(hixl-with-cann PROPERTIES CXX_STANDARD 20)
