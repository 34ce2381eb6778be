# Makes find_program find nothing, as on a machine with no Rust.
enable_language(C)
set(CMAKE_FIND_ROOT_PATH "${CMAKE_BINARY_DIR}/empty")
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM ONLY)
