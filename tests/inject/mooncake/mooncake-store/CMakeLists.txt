set(CMAKE_CXX_STANDARD 20)
add_compile_options(-Wall -Wextra -Werror)

# The same program that tests/package builds against Weir's own headers.
add_executable(store main.cpp peer.cpp)
target_link_libraries(store PRIVATE transfer_engine)
add_executable(c_caller c_caller.c)
target_link_libraries(c_caller PRIVATE transfer_engine $<TARGET_OBJECTS:rpc_communicator>)
if(USE_ASCEND_DIRECT)
  target_compile_definitions(c_caller PRIVATE USE_ASCEND_DIRECT)
endif()
install(TARGETS store DESTINATION bin)
