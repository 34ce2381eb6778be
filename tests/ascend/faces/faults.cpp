// A fault ends the call in time, with the right status and one line that names it. The next call works.

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <thread>

#include "harness.h"

namespace {

constexpr int32_t kShort = 500;
// What a busy machine may add to a timeout.
long Slack() { return link_name == "rdma" ? 10000 : 2000; }

struct Rig {
  Rig() {
    handle = node.Register(local);
    Works();
  }

  Descs Blocks() const {
    Descs descs;
    for (size_t at = 0; at < MiB; at += 4 * KiB)
      descs.push_back({local.address + at, target->address + at, 4 * KiB});
    return descs;
  }

  Status Move(bool async, TransferOp op, int32_t ms = kLong) {
    const Stopwatch watch;
    const Status status = node.Move(async, target->name, op, Blocks(), ms);
    CHECK(watch.Milliseconds() < ms + Slack());
    return status;
  }

  // Leaves both sides with the same bytes, so that a write that lands late changes nothing.
  void Works() {
    local.Write(Pattern(MiB, 1));
    CHECK_EQ(Move(false, READ), SUCCESS);
    CHECK(local.Read() == Pattern(MiB, 2));
    CHECK(TakeWarnings().empty());
  }

  // Thaws the target, and shows that no earlier read lands afterwards.
  void StaysUntouched() {
    local.Write(Pattern(MiB, 3));
    target->Thaw();
    Buffer other(kDevice, MiB);
    for (int i = 0; i < 3; i++)
      CHECK_EQ(node.Move(false, target->name, READ, {{other.address, target->address, MiB}}), SUCCESS);
    CHECK(local.Read() == Pattern(MiB, 3));
  }

  std::unique_ptr<Target> target = std::make_unique<Target>(kDevice, MiB);
  Buffer local{kDevice, MiB};
  Node node;
  MemHandle handle;
};

CASE(a_failed_device_copy, kEveryLink) {
  Rig rig;
  for (bool async : {false, true}) {
    for (TransferOp op : {READ, WRITE}) {
      aclDoubleFailCopies(1);
      CHECK_EQ(rig.Move(async, op), FAILED);
      CHECK(LoggedOnce("aclrtMemcpy"));
      rig.Works();
      rig.target->FailCopies(1);
      CHECK_EQ(rig.Move(async, op), FAILED);
      CHECK(LoggedOnce("the peer could not"));
      rig.Works();
    }
  }
}

CASE(a_peer_that_dies_under_a_transfer, kEveryLink) {
  Rig rig;
  for (bool async : {false, true}) {
    rig.target->Freeze();
    const TransferReq request = async ? rig.node.Start(rig.target->name, READ, rig.Blocks()) : nullptr;
    std::thread killer([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      rig.target->Kill();
    });
    if (async) {
      CHECK_EQ(rig.node.Finish(request), TransferStatus::FAILED);
    } else {
      // The second only if this thread was so slow that the peer died first.
      const Status status = rig.Move(false, READ);
      CHECK(status == FAILED || status == NOT_CONNECTED);
    }
    CHECK(LoggedOnce("nothing listens there"));
    killer.join();

    CHECK_EQ(rig.Move(false, READ), NOT_CONNECTED);
    CHECK(LoggedOnce("nothing listens there"));
    CHECK_EQ(rig.node.Connect(rig.target->name.c_str(), kLong), NOT_CONNECTED);
    CHECK(LoggedOnce("nothing listens there"));
    rig.target = std::make_unique<Target>(kDevice, MiB, rig.target->name);
    rig.Works();
  }
}

CASE(a_frozen_peer, kEveryLink) {
  Rig rig;
  for (TransferOp op : {READ, WRITE}) {
    rig.target->Freeze();
    const Stopwatch watch;
    CHECK_EQ(rig.Move(false, op, kShort), TIMEOUT);
    CHECK(watch.Milliseconds() >= kShort);
    CHECK(LoggedOnce(rig.target->name + " frozen"));
    op == READ ? rig.StaysUntouched() : rig.target->Thaw();
    rig.Works();
  }
}

CASE(a_request_to_a_frozen_peer_fails_and_never_times_out, kOnce) {
  setenv("MC_TRANSFER_TIMEOUT", "2", 1);
  Rig rig;
  rig.target->Freeze();
  CHECK_EQ(rig.Move(true, READ, 2000), FAILED);
  CHECK(LoggedOnce("frozen"));
  rig.StaysUntouched();
  rig.Works();
}

CASE(connect_to_a_frozen_peer, kOnce) {
  Target target(kPinned, KiB);
  Node node(FreeName(), {{"AutoConnect", "0"}});
  target.Freeze();
  const Stopwatch watch;
  CHECK_EQ(node.Connect(target.name.c_str(), 100), TIMEOUT);
  CHECK(watch.Milliseconds() < 100 + Slack() && LoggedOnce("frozen"));
  target.Thaw();
  for (int i = 0; i < 2; i++) CHECK_EQ(node.Connect(target.name.c_str(), kLong), SUCCESS);
}

CASE(disconnect_stops_and_reclaims_abandoned_requests, kEveryLink) {
  Rig rig;
  rig.target->Freeze();
  std::vector<TransferReq> requests;
  for (int i = 0; i < 10; i++) requests.push_back(rig.node.Start(rig.target->name, READ, rig.Blocks()));
  // Another peer's progress is no reason to wait.
  Buffer own(kPinned, KiB);
  const MemHandle own_handle = rig.node.Register(own);
  std::atomic<bool> is_over{false};
  std::thread bystander([&] {
    for (; !is_over; std::this_thread::sleep_for(std::chrono::milliseconds(10)))
      CHECK_EQ(rig.node.Move(false, rig.node.name, READ, {{own.address, own.address + 8, 8}}), SUCCESS);
  });
  const Stopwatch watch;
  CHECK_EQ(rig.node.Disconnect(rig.target->name.c_str(), 20000), SUCCESS);
  CHECK(watch.Milliseconds() < kShort + Slack());
  is_over = true;
  bystander.join();
  CHECK_EQ(rig.node.DeregisterMem(own_handle), SUCCESS);
  rig.StaysUntouched();
  CHECK_EQ(rig.node.Finish(requests[0]), TransferStatus::FAILED);
  CHECK(LoggedOnce("Disconnect"));
  rig.Works();
}

CASE(disconnect_ends_a_blocked_call, kLocalLinks) {
  Rig rig;
  rig.target->Freeze();
  std::atomic<Status> status{SUCCESS};
  std::thread caller([&] { status = rig.Move(false, READ, 10000); });
  while (status == SUCCESS) CHECK_EQ(rig.node.Disconnect(rig.target->name.c_str(), 10), SUCCESS);
  caller.join();
  CHECK_EQ(status, FAILED);
  rig.StaysUntouched();
}

CASE(disconnect_spares_transfers_that_are_moving, kLocalLinks) {
  Rig rig;
  std::vector<std::thread> threads;
  for (bool async : {false, false, true, true}) {
    threads.emplace_back([&, async] {
      for (int i = 0; i < 30; i++) {
        CHECK_EQ(rig.Move(async, READ), SUCCESS);
        CHECK_EQ(rig.node.Disconnect(rig.target->name.c_str(), kLong), SUCCESS);
      }
    });
  }
  for (auto &thread : threads) thread.join();
}

// Longer than a Disconnect waits for a peer that is silent.
CASE(disconnect_waits_for_a_long_request_unless_its_poller_gives_up, kOnce) {
  Rig rig;
  const Descs descs(4000, {rig.local.address, rig.target->address, MiB});
  TransferReq request = rig.node.Start(rig.target->name, READ, descs);
  CHECK_EQ(rig.node.Disconnect(rig.target->name.c_str(), 2 * kLong), SUCCESS);
  CHECK_EQ(rig.node.Finish(request), TransferStatus::COMPLETED);

  rig.target->Freeze();
  request = rig.node.Start(rig.target->name, READ, Descs(20000, descs[0]));
  TransferStatus state;
  CHECK(rig.node.GetTransferStatus(request, state) == SUCCESS && state == TransferStatus::WAITING);
  rig.target->Thaw();
  CHECK_EQ(rig.node.Disconnect(rig.target->name.c_str(), kLong), SUCCESS);
  rig.StaysUntouched();
  CHECK_EQ(rig.node.Finish(request), TransferStatus::FAILED);
}

CASE(disconnect_spares_a_later_request, kOnce) {
  Rig rig;
  rig.target->Freeze();
  const TransferReq earlier = rig.node.Start(rig.target->name, READ, rig.Blocks());
  std::atomic<bool> is_over{false};
  std::thread caller([&] {
    CHECK_EQ(rig.node.Disconnect(rig.target->name.c_str(), kLong), SUCCESS);
    is_over = true;
  });
  // The last but one began under the Disconnect, unless this thread slept through most of it.
  std::vector<TransferReq> later;
  for (; !is_over; std::this_thread::sleep_for(std::chrono::milliseconds(20)))
    later.push_back(rig.node.Start(rig.target->name, READ, {{rig.local.address, rig.target->address, 1}}));
  caller.join();
  rig.target->Thaw();
  if (later.size() > 10) CHECK_EQ(rig.node.Finish(later.end()[-2]), TransferStatus::COMPLETED);
  CHECK_EQ(rig.node.Finish(earlier), TransferStatus::FAILED);
}

// Mooncake abandons the others without a word. TENT goes on polling them.
CASE(one_failed_request_and_the_others_to_its_peer, kLocalLinks) {
  Rig rig;
  rig.target->Freeze();
  const TransferReq other = rig.node.Start(rig.target->name, READ, rig.Blocks());
  CHECK_EQ(rig.node.Move(true, rig.target->name, READ, {{rig.local.address, 0, 1}}), FAILED);
#ifdef FACE_HIXL
  rig.target->Thaw();
  CHECK_EQ(rig.node.Finish(other), TransferStatus::COMPLETED);
#else
  rig.StaysUntouched();
  CHECK_EQ(rig.node.Finish(other), TransferStatus::FAILED);
#endif
}

CASE(deregister_and_finalize_are_fences, kLocalLinks) {
  Rig rig;
  rig.target->Freeze();
  const TransferReq request = rig.node.Start(rig.target->name, READ, rig.Blocks());
  CHECK_EQ(rig.node.DeregisterMem(rig.handle), SUCCESS);
  rig.StaysUntouched();
  CHECK_EQ(rig.node.Finish(request), TransferStatus::FAILED);
  CHECK(LoggedOnce("unregistered"));

  rig.node.Register(rig.local);
  rig.target->Freeze();
  rig.node.Start(rig.target->name, READ, rig.Blocks());
  rig.node.Finalize();
  CHECK_EQ(rig.node.Initialize(rig.node.name.c_str(), {}), SUCCESS);
  rig.StaysUntouched();
}

CASE(another_user_is_refused, kOnce) {
  constexpr uid_t kNobody = 65534;
  Target target(kDevice, MiB);
  // This needs root.
  CHECK_EQ(setuid(kNobody), 0);
  Buffer local(kPageable, MiB);
  Node node;
  node.Register(local);
  for (TransferOp op : {READ, WRITE}) {
    CHECK_EQ(node.Move(false, target.name, op, {{local.address, target.address, MiB}}), NOT_CONNECTED);
    CHECK(LoggedOnce("export WEIR_ALLOW=127.0.0.1"));
  }
  CHECK(local.Read() == Pattern(MiB, 1));
  CHECK(target.Read() == Pattern(MiB, 2));
}

}  // namespace
