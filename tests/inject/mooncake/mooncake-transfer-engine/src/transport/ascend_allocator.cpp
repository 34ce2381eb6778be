extern "C" int ascend_allocator() { return 1; }
