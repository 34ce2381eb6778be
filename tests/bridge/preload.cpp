// The bridge as a library to lay over Mooncake's 0.3.13.post1 wheel, whose Store and Python module then call
// it in place of their own engine. For tests only: it holds for that one release's layouts.

// Functions that the headers define in place must be emitted too. preload.map chooses which are exported.
#define WEIR_HIDDEN __attribute__((used))
// The wheel's tasks have another layout, so it must find none.
#define WEIR_BRIDGE_NO_TASK_LIST

#include "../../src/cxx/bridge/weir_bridge.cpp"

#ifdef __x86_64__
namespace mooncake {
static_assert(sizeof(TransferEngine) == 56);
static_assert(sizeof(TransferRequest) == 56);
static_assert(sizeof(Status) == 16);
static_assert(sizeof(Topology) == 200);
static_assert(sizeof(TransferMetadata::BufferDesc) == 192);
static_assert(sizeof(Transport::BatchDesc) == 72);
static_assert(offsetof(TransferMetadata::SegmentDesc, buffers) == 288);
static_assert(offsetof(TransferMetadata::BufferDesc, addr) == 32);
static_assert(offsetof(Transport::BatchDesc, start_timestamp) == 48);
}  // namespace mooncake
#endif

// The linker sends the bridge's calls of two functions through here, for the tests to see.
extern "C" {

transfer_engine_t preload_last_engine;
int preload_republished;

decltype(weir_create_transfer_engine) __real_weir_create_transfer_engine;
decltype(weir_republish) __real_weir_republish;

transfer_engine_t __wrap_weir_create_transfer_engine(const char *store, const char *name, const char *host,
                                                     uint64_t port, int auto_discover) {
  return preload_last_engine = __real_weir_create_transfer_engine(store, name, host, port, auto_discover);
}

int __wrap_weir_republish(transfer_engine_t engine) {
  int result = __real_weir_republish(engine);
  __atomic_fetch_add(&preload_republished, result == 0, __ATOMIC_RELAXED);
  return result;
}
}
