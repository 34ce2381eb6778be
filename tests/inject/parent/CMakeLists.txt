# A project that contains Mooncake and makes the call itself. It gets Weir by ROUTE from WEIR.
cmake_minimum_required(VERSION 3.16)
project(Parent C CXX)

if(MOONCAKE)
  add_subdirectory("${MOONCAKE}" mooncake)
endif()
# After Mooncake, whose folders then cannot see Weir's targets.
if(ROUTE STREQUAL "add_subdirectory")
  add_subdirectory("${WEIR}" weir EXCLUDE_FROM_ALL)
elseif(ROUTE STREQUAL "elsewhere")
  add_subdirectory(elsewhere)
else()
  find_package(Weir REQUIRED COMPONENTS ${COMPONENT} PATHS "${WEIR}" NO_DEFAULT_PATH)
endif()
weir_replace_transfer_engine(${ARGUMENTS})
# The flag may have made the call already.
weir_replace_transfer_engine()
