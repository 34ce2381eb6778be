extern "C" int rpc_communicator() { return 1; }
