// ADXL's static functions, which need no engine.

#include <cstring>
#include <thread>

#include "harness.h"

namespace {

CASE(capabilities, kOnce) {
  for (FeatureType feature : {AUTO_CONNECT, CLIENT_SERVER_COMM, FeatureType(77)}) {
    int32_t value = -1;
    CHECK_EQ(Engine::GetCapability(feature, value), SUCCESS);
    CHECK_EQ(value, feature == AUTO_CONNECT);
  }
}

CASE(allocated_memory_can_be_imported_and_is_given_back, kOnce) {
  void *memory, *pages, *view;
  CHECK_EQ(Engine::MallocMem(MEM_HOST, 3 * MiB + 1, &memory), SUCCESS);
  CHECK_EQ(aclDoubleCount("aclrtMemSetAccess"), 1);
  strcpy((char *)memory + 3 * MiB - 5, "bytes");
  aclrtMemFabricHandle first, second;
  CHECK_EQ(Engine::ExportToShareableHandle(memory, first), SUCCESS);
  CHECK_EQ(Engine::ExportToShareableHandle(memory, second), SUCCESS);
  CHECK(memcmp(&first, &second, sizeof first) == 0);
  CHECK_EQ(aclDoubleCount("aclrtMemExportToShareableHandleV2"), 1);
  CHECK_EQ(aclrtMemImportFromShareableHandleV2(&first, 2, 0, &pages), 0);
  CHECK_EQ(aclrtReserveMemAddress(&view, 4 * MiB, 0, nullptr, 1), 0);
  CHECK_EQ(aclrtMapMem(view, 4 * MiB, 0, pages, 0), 0);
  CHECK(strcmp((char *)view + 3 * MiB - 5, "bytes") == 0);
  CHECK_EQ(Engine::ExportToShareableHandle(view, second), PARAM_INVALID);

  std::thread([&] { CHECK_EQ(Engine::FreeMem(memory), SUCCESS); }).join();
  for (const char *call : {"aclrtUnmapMem", "aclrtReleaseMemAddress", "aclrtFreePhysical"})
    CHECK_EQ(aclDoubleCount(call), 1);
  CHECK_EQ(TakeWarnings().size(), 1);
  CHECK_EQ(Engine::FreeMem(memory), PARAM_INVALID);
  CHECK_EQ(Engine::MallocMem(MEM_HOST, 0, &memory), PARAM_INVALID);
  CHECK_EQ(Engine::MallocMem(MEM_DEVICE, MiB, &memory), UNSUPPORTED);
}

CASE(a_machine_with_no_fabric_gets_pinned_memory, kOnce) {
  setenv("ACL_DOUBLE_NO_FABRIC", "1", 1);
  void *memory;
  aclrtMemFabricHandle handle;
  CHECK_EQ(Engine::MallocMem(MEM_HOST, MiB, &memory), SUCCESS);
  memset(memory, 1, MiB);
  CHECK_EQ(Engine::ExportToShareableHandle(memory, handle), UNSUPPORTED);
  CHECK_EQ(Engine::FreeMem(memory), SUCCESS);
  CHECK_EQ(aclDoubleCount("aclrtFreeHost"), 1);
}

}  // namespace
