// Guard mode over the vendor's double. This program links the shim, so the double's calls to itself land there.

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <thread>

#include "harness.h"

namespace {

namespace fs = std::filesystem;

const fs::path kVendor = VENDOR_DOUBLE;

void Guard(const fs::path &vendor = kVendor) { setenv("WEIR_ADXL_VENDOR", vendor.c_str(), 1); }

long VendorCount(const char *name) {
  void *library = dlopen(kVendor.c_str(), RTLD_NOW | RTLD_NOLOAD);
  CHECK(library);
  return reinterpret_cast<long (*)(const char *)>(dlsym(library, "vendorDoubleCount"))(name);
}

Descs Pieces(uintptr_t local, uintptr_t remote, size_t count) {
  Descs descs;
  for (size_t i = 0; i < count; i++) descs.push_back({local + i * 8, remote + i * 8, 8});
  return descs;
}

void ManyThreadsAndPeers(long bound) {
  constexpr size_t kCount = 5000, kBytes = kCount * 8;
  Guard();
  Target targets[] = {{kDevice, kBytes}, {kDevice, kBytes}, {kPinned, kBytes}};
  Node node;
  std::vector<std::thread> threads;
  for (int i = 0; i < 12; i++) {
    threads.emplace_back([&, i] {
      CHECK_EQ(aclrtSetDevice(0), 0);
      Buffer local(kDevice, kBytes);
      const MemHandle handle = node.Register(local);
      Target &target = targets[i % 3];
      CHECK_EQ(node.Move(i % 2, target.name, READ, Pieces(local.address, target.address, kCount)), SUCCESS);
      CHECK(local.Read() == Pattern(kBytes, 2));
      CHECK_EQ(node.DeregisterMem(handle), SUCCESS);
    });
  }
  for (auto &thread : threads) thread.join();
  CHECK(VendorCount("high_water") > 0 && VendorCount("high_water") <= bound);
  CHECK(VendorCount("TransferAsync") > 6);
}

CASE(guard_bounds_all_threads_and_peers, kOnce) { ManyThreadsAndPeers(1024); }

CASE(guard_takes_its_bound_from_the_setting, kOnce) {
  setenv("WEIR_ADXL_CREDITS", "100", 1);
  ManyThreadsAndPeers(100);
}

CASE(guard_passes_the_vendors_own_calls_back, kOnce) {
  Guard();
  {
    Buffer buffer(kPinned, 16);
    Node node(FreeName(), {{"AutoConnect", "1"}, {"adxl.BufferPool", "4:8"}});
    node.Register(buffer);
    CHECK_EQ(node.Move(false, node.name, WRITE, {{buffer.address, buffer.address + 8, 8}}), SUCCESS);
    CHECK(buffer.Read() == Pattern(8, 1) + Pattern(8, 1));
  }
  for (const char *call : {"RegisterMem host", "Finalize", "destructor"}) CHECK_EQ(VendorCount(call), 1);
  // Nothing but the vendor itself called these.
  for (const char *call : {"Connect", "Disconnect", "DeregisterMem"}) CHECK_EQ(VendorCount(call), 1);
  // From its constructor and its destructor.
  CHECK_EQ(VendorCount("Finalize at rest"), 2);
  CHECK(TakeWarnings().empty());
}

CASE(guard_catches_the_vendors_exceptions, kOnce) {
  setenv("WEIR_ADXL_CREDITS", "1", 1);
  Guard();
  Buffer buffer(kPinned, 16);
  Node node;
  const Descs descs{{buffer.address, buffer.address + 8, 8}};
  TransferReq request;
  CHECK_EQ(node.Connect("throw", kLong), FAILED);
  CHECK_EQ(node.TransferSync("throw", READ, descs, kLong), FAILED);
  CHECK_EQ(node.TransferAsync("throw", READ, descs, {}, request), FAILED);
  CHECK_EQ(TakeWarnings().size(), 3);
  CHECK_EQ(node.Move(false, node.name, READ, descs), SUCCESS);
}

CASE(guard_forwards_the_static_functions, kOnce) {
  Guard();
  int32_t value = 0;
  void *memory;
  aclrtMemFabricHandle handle;
  CHECK(Engine::GetCapability(CLIENT_SERVER_COMM, value) == SUCCESS && value == 1);
  CHECK_EQ(Engine::MallocMem(MEM_HOST, MiB, &memory), SUCCESS);
  CHECK_EQ(Engine::ExportToShareableHandle(memory, handle), SUCCESS);
  CHECK(strcmp(handle.bytes, "the vendor's") == 0);
  CHECK_EQ(Engine::FreeMem(memory), SUCCESS);
  CHECK(VendorCount("MallocMem") == 1 && VendorCount("FreeMem") == 1);
}

CASE(guard_refuses_what_is_not_the_vendor, kOnce) {
  Dl_info shim;
  CHECK(dladdr(dlsym(RTLD_DEFAULT, "_ZN4adxl10AdxlEngineC2Ev"), &shim));
  const fs::path folder = kVendor.parent_path() / std::to_string(getpid());
  fs::create_directory(folder);
  fs::create_symlink(shim.dli_fname, folder / "link.so");
  fs::copy_file(shim.dli_fname, folder / "copy.so");
  const std::pair<fs::path, const char *> refusals[] = {
      {shim.dli_fname, "Weir's own"},     {folder / "link.so", "Weir's own"},
      {folder / "copy.so", "Weir's own"}, {"libllm_datadist.so", "relative"},
      {folder / "none.so", "be loaded"},  {kVendor.parent_path() / "../libmetadef.so", "has no adxl"},
  };
  for (const auto &[path, cause] : refusals) {
    Guard(path);
    CHECK_EQ(Engine().Initialize(FreeName().c_str(), {}), PARAM_INVALID);
    CHECK(LoggedOnce(cause));
  }
  fs::remove_all(folder);

  Guard();
  Node first;
  CHECK_EQ(Engine().Initialize(first.name.c_str(), {}), FAILED);
  CHECK(LoggedOnce("the vendor's Initialize answered 503900"));
}

CASE(guard_holds_timed_out_credits_until_disconnect, kOnce) {
  setenv("WEIR_ADXL_CREDITS", "1", 1);
  Guard();
  Target target(kDevice, KiB);
  Buffer local(kDevice, KiB);
  Node node(FreeName(), {{"AutoConnect", "0"}});
  const Descs descs = Pieces(local.address, target.address, KiB / 8);
  CHECK_EQ(node.Move(false, target.name, READ, descs), NOT_CONNECTED);
  CHECK(LoggedOnce("not connected"));
  for (int i = 0; i < 2; i++) CHECK_EQ(node.Connect(target.name.c_str(), kLong), SUCCESS);
  target.Freeze();
  CHECK_EQ(node.Move(false, target.name, READ, descs, 300), TIMEOUT);
  CHECK(LoggedOnce("the vendor's TransferSync answered 103901"));
  target.Thaw();
  CHECK_EQ(node.Move(false, target.name, READ, descs, 300), TIMEOUT);
  CHECK(LoggedOnce("Disconnect " + target.name));
  CHECK_EQ(node.Disconnect(target.name.c_str(), kLong), SUCCESS);
  CHECK_EQ(node.Connect(target.name.c_str(), kLong), SUCCESS);
  CHECK_EQ(node.Move(false, target.name, READ, descs), SUCCESS);
  CHECK(local.Read() == Pattern(KiB, 2) && VendorCount("high_water") == 1);
}

CASE(guard_makes_deregister_wait, kOnce) {
  Guard();
  Target target(kDevice, MiB);
  Buffer local(kDevice, MiB);
  Node node;
  for (bool async : {false, true}) {
    const MemHandle handle = node.Register(local);
    target.Freeze();
    std::thread caller([&] {
      CHECK_EQ(aclrtSetDevice(0), 0);
      CHECK_EQ(node.Move(async, target.name, READ, Pieces(local.address, target.address, 1000)), SUCCESS);
    });
    while (VendorCount("in_use") == 0) std::this_thread::yield();
    std::thread thawer([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      target.Thaw();
    });
    CHECK_EQ(node.DeregisterMem(handle), SUCCESS);
    CHECK_EQ(VendorCount("DeregisterMem under a transfer"), 0);
    caller.join();
    thawer.join();
  }
}

}  // namespace
