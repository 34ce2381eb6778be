// Names, options and handles.

#include <set>

#include "harness.h"

namespace {

CASE(the_port_in_the_name_is_binding, kOnce) {
  Node first;
  Engine second;
  CHECK(second.Initialize(first.name.c_str(), {}) != SUCCESS);
  CHECK(LoggedOnce("the port of " + first.name + " is taken"));
  first.Finalize();
  CHECK_EQ(second.Initialize(first.name.c_str(), {}), SUCCESS);
}

CASE(peers_use_the_name_as_it_was_written, kOnce) {
  Buffer local(kPinned, KiB), remote(kPinned, KiB, 2);
  // An IPv6 name that works even where the loopback device has no IPv6 address.
  Node node, peer(FreeName("[::ffff:127.0.0.1]"));
  peer.Register(remote);
  for (Node *from : {&node, &peer}) {
    local.Write(Pattern(KiB, 1));
    CHECK_EQ(from->Move(false, peer.name, READ, {{local.address, remote.address, KiB}}), SUCCESS);
    CHECK(local.Read() == remote.Read());
  }
}

CASE(options, kOnce) {
  Engine engine;
  const std::string name = FreeName();
  CHECK_EQ(engine.Initialize(name.c_str(), {{"adxl.BufferPool", "4:8"}}), PARAM_INVALID);
  CHECK(LoggedOnce("unset ASCEND_BUFFER_POOL"));
  CHECK_EQ(engine.Initialize(name.c_str(), {{"RdmaTrafficClass", "high"}}), PARAM_INVALID);
  CHECK(LoggedOnce("from 0 to 255"));
  Options options{{"adxl.BufferPool", "0:0"}, {"adxl.LocalCommRes", "{}"}, {"Unknown", "\xff"}};
  options["GlobalResourceConfig"] = "{\"a\": 1}";
  CHECK_EQ(engine.Initialize(name.c_str(), options), SUCCESS);
  CHECK_EQ(engine.Initialize(FreeName().c_str(), {}), PARAM_INVALID);
  CHECK(LoggedOnce("already running"));
}

CASE(calls_before_initialize_and_after_finalize, kOnce) {
  Engine engine;
  const std::string name = FreeName();
  for (int round = 0; round < 2; round++) {
    void *handle = &engine;
    TransferStatus state;
    for (Status status : {engine.RegisterMem({1, 1}, MEM_HOST, handle), engine.DeregisterMem(handle),
                          engine.Connect(name.c_str(), 1), engine.Disconnect(name.c_str(), 1),
                          engine.TransferSync(name.c_str(), READ, {}, 1),
                          engine.TransferAsync(name.c_str(), READ, {}, {}, handle),
                          engine.GetTransferStatus(handle, state)})
      CHECK_EQ(status, PARAM_INVALID);
    CHECK_EQ(TakeWarnings().size(), 7);
    engine.Finalize();
    CHECK_EQ(engine.Initialize(name.c_str(), {}), SUCCESS);
    engine.Finalize();
  }
}

CASE(bad_arguments, kLocalLinks) {
  Target target(kDevice, MiB);
  Buffer local(kDevice, MiB);
  Node node;
  const MemHandle stale = node.Register(local);
  CHECK_EQ(node.DeregisterMem(stale), SUCCESS);
  const MemHandle live = node.Register(local);
  MemHandle other;
  CHECK_EQ(node.DeregisterMem(stale), PARAM_INVALID);
  CHECK_EQ(node.RegisterMem({local.address + 1, 1}, MEM_DEVICE, other), PARAM_INVALID);
  CHECK_EQ(node.RegisterMem({0, 0}, MEM_HOST, other), PARAM_INVALID);
  CHECK_EQ(node.Move(false, "not a name", READ, {{local.address, target.address, 1}}), PARAM_INVALID);
  CHECK_EQ(node.Move(false, target.name, READ, {{local.address, target.address, 1}}, 0), PARAM_INVALID);
  CHECK_EQ(TakeWarnings().size(), 5);
  CHECK_EQ(node.Move(false, target.name, WRITE, {{local.address, target.address + 1, MiB}}), PARAM_INVALID);
  CHECK(LoggedOnce("not inside memory that the peer has registered"));
  CHECK(target.Read() == Pattern(MiB, 2));

  for (bool async : {false, true}) CHECK_EQ(node.Move(async, target.name, READ, {}), SUCCESS);
  CHECK_EQ(node.Disconnect(FreeName().c_str(), 0), SUCCESS);
  CHECK_EQ(node.DeregisterMem(live), SUCCESS);
}

CASE(request_handles_are_freed_and_never_reused, kOnce) {
  Buffer buffer(kPinned, KiB);
  std::set<TransferReq> seen;
  for (int engine = 0; engine < 2; engine++) {
    Node node;
    node.Register(buffer);
    for (int i = 0; i < 500; i++) {
      const TransferReq request = node.Start(node.name, READ, {{buffer.address, buffer.address + 8, 8}});
      CHECK(seen.insert(request).second);
      CHECK_EQ(node.Finish(request), TransferStatus::COMPLETED);
    }
    TransferStatus state;
    for (TransferReq request : {*seen.begin(), *seen.rbegin(), TransferReq{}})
      CHECK_EQ(node.GetTransferStatus(request, state), PARAM_INVALID);
  }
}

}  // namespace
