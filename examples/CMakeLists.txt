# cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<Weir's prefix> && cmake --build build/examples
cmake_minimum_required(VERSION 3.19)
project(WeirExamples LANGUAGES C CXX)

find_package(Weir 0.1 REQUIRED)
add_compile_options(-Wall -Wextra -Werror)

add_executable(write_block write_block.c)
target_link_libraries(write_block PRIVATE Weir::transfer_engine)

add_executable(pull_kv_cache pull_kv_cache.cpp)
target_link_libraries(pull_kv_cache PRIVATE Weir::transfer_engine)
# Filling and checking gigabytes is slow without it.
target_compile_options(pull_kv_cache PRIVATE -O2)
