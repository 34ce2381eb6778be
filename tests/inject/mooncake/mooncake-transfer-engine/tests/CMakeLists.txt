add_executable(test_of_internals ../src/transport/stock.cpp)
