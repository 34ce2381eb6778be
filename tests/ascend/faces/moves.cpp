// Bytes arrive where they should, and nowhere else.

#include <weir.h>

#include <thread>

#include "harness.h"

namespace {

// Unaligned, out of order and with gaps. One is empty, and one fills half of the buffer.
Descs Scattered(uintptr_t local, uintptr_t remote, size_t size, size_t shift) {
  Descs descs{{local + size / 2 + shift, remote + size / 2 + 3, size / 2 - 9}};
  const size_t step = 4 * KiB, count = size / 2 / step;
  for (size_t i = 0; i < count; i++)
    descs.push_back({local + i * step + shift, remote + (count - 1 - i) * step + 1, i * 331 % (step - 8)});
  return descs;
}

// Both ways and with both kinds of call. Gives the bytes moved.
size_t Exchange(Node &node, Buffer &local, const std::string &peer, uintptr_t remote,
                const std::function<Bytes()> &read_remote) {
  size_t moved = 0, round = 0;
  for (bool async : {false, true}) {
    for (TransferOp op : {READ, WRITE}) {
      Bytes near = Pattern(local.size, 10 + ++round), far = read_remote();
      local.Write(near);
      const Descs descs = Scattered(local.address, remote, local.size, round);
      CHECK_EQ(node.Move(async, peer, op, descs), SUCCESS);
      for (const auto &desc : descs) {
        const size_t here = desc.local_addr - local.address, there = desc.remote_addr - remote;
        op == READ ? far.copy(&near[here], desc.len, there) : near.copy(&far[there], desc.len, here);
        moved += desc.len;
      }
      CHECK(local.Read() == near);
      CHECK(read_remote() == far);
    }
  }
  return moved;
}

void Between(Kind near, Kind far, bool registers_local) {
  const size_t size = link_name == "rdma" ? MiB : 4 * MiB;
  Target target(far, size);
  Buffer local(near, size);
  Node node(FreeName(), {{"AutoConnect", "1"}, {"adxl.RdmaTrafficClass", "132"}, {"RdmaServiceLevel", "4"}});
  if (registers_local) node.Register(local);
  const size_t moved = Exchange(node, local, target.name, target.address, [&] { return target.Read(); });
  node.Finalize();
  CHECK_EQ(BytesCarried(link_name), moved);
  CHECK(TakeWarnings().empty());
}

CASE(host_memory, kEveryLink) { Between(kPageable, kPinned, true); }
CASE(device_memory, kEveryLink) { Between(kDevice, kDevice, true); }
CASE(unregistered_host_to_device, kEveryLink) { Between(kPageable, kDevice, false); }
CASE(unregistered_device_to_host, kEveryLink) { Between(kDevice, kPinned, false); }

CASE(own_name_and_a_sibling_as_peers, kOnce) {
  for (Kind near : {kPageable, kDevice}) {
    for (Kind far : {kPinned, kDevice}) {
      Buffer local(near, MiB), remote(far, MiB, 2);
      Node node(FreeName(), {{"EnableUseFabricMem", "1"}}), sibling;
      for (Node *peer : {&node, &sibling}) {
        peer->Register(remote);
        Exchange(node, local, peer->name, remote.address, [&] { return remote.Read(); });
      }
    }
  }
}

CASE(threads_need_no_context, kLocalLinks) {
  Target target(kDevice, MiB);
  Buffer registered(kDevice, MiB), unregistered(kDevice, MiB);
  Node node;
  MemHandle handle;
  std::thread([&] { handle = node.Register(registered); }).join();
  for (Buffer *local : {&registered, &unregistered}) {
    for (bool async : {false, true}) {
      local->Write(Pattern(MiB, 1));
      const Descs descs{{local->address, target.address, MiB}};
      std::thread([&] { CHECK_EQ(node.Move(async, target.name, READ, descs), SUCCESS); }).join();
      CHECK(local->Read() == Pattern(MiB, 2));
    }
  }
  std::thread([&] { CHECK_EQ(node.DeregisterMem(handle), SUCCESS); }).join();
}

CASE(one_copy_call_serves_64_descriptors_on_each_side, kEveryLink) {
  const size_t count = link_name == "rdma" ? 512 : 2048, size = count * 2 * 16 * KiB;
  Target target(kDevice, size);
  Buffer local(kDevice, size);
  Node node;
  node.Register(local);
  for (size_t length : {16 * KiB, size_t{4160}, size_t{61}}) {
    // With gaps, so that no two can be merged.
    Descs descs;
    for (size_t i = 0; i < count; i++)
      descs.push_back({local.address + i * 2 * length, target.address + (count - 1 - i) * 2 * length, length});
    for (TransferOp op : {READ, WRITE}) {
      const long near_before = aclDoubleCount("copy_calls"), far_before = target.CopyCalls();
      CHECK_EQ(node.Move(false, target.name, op, descs), SUCCESS);
      const size_t near = aclDoubleCount("copy_calls") - near_before, far = target.CopyCalls() - far_before;
      fprintf(stderr, "%zu of %zu bytes, op %d: %zu calls here and %zu there\n", count, length, op, near, far);
      CHECK(near > 0 && near * 64 <= count);
      CHECK(far > 0 && far * 64 <= count);
    }
  }
}

CASE(the_ascend_transport_chooses_as_discovery_does, kEveryLink) {
  // With this the transport is installed from the start. A filter that matches nothing keeps RDMA off instead.
  if (link_name != "rdma") unsetenv("MC_FORCE_TCP"), setenv("MC_TE_FILTERS", "none", 1);
  Target target(kPinned, MiB);
  Buffer local(kPinned, MiB);
  transfer_engine_t engine = weir_create_transfer_engine("P2PHANDSHAKE", "127.0.0.1", "", 0, 0);
  CHECK(weir_install_transport(engine, "ascend", nullptr));
  transfer_request request{OPCODE_READ, (void *)local.address, weir_open_segment(engine, target.name.c_str()),
                           target.address, MiB};
  const batch_id_t batch = weir_allocate_batch_id(engine, 1);
  CHECK_EQ(weir_submit_transfer(engine, batch, &request, 1), 0);
  CHECK_EQ(weir_wait(engine, batch, kLong), 0);
  uint64_t carried = 0;
  weir_counter(engine, (link_name + ".read_bytes").c_str(), &carried);
  CHECK_EQ(carried, MiB);
  CHECK(local.Read() == Pattern(MiB, 2));
  weir_destroy_transfer_engine(engine);
}

}  // namespace
