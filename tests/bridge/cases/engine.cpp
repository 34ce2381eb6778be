// The engine's life, its batches and its notices, and bad input to each.
#include <sys/wait.h>

#include <set>

#include "harness.h"

using namespace std::string_literals;

TEST(moves_bytes_both_ways) {
  Node one, other;
  Bytes wanted = other.bytes;
  BatchID batch = one.engine.allocateBatchID(2);
  CHECK_OK(one.engine.submitTransfer(batch, {one.request(kRead, other, 0, 100)}));
  CHECK_OK(one.engine.submitTransfer(batch, {one.request(kRead, other, 100, kSize - 100)}));
  TransferStatus status = finish(one.engine, batch);
  CHECK_THAT(status.s == Transport::COMPLETED && status.transferred_bytes == kSize && one.bytes == wanted);
  CHECK_OK(one.engine.getTransferStatus(batch, 0, status));
  CHECK_THAT(status.s == Transport::COMPLETED && status.transferred_bytes == 100);
  CHECK_OK(one.engine.freeBatchID(batch));

  wanted = random_bytes();
  std::copy(wanted.begin(), wanted.end(), one.bytes.begin());
  CHECK_THAT(transfer(one.engine, {one.request(kWrite, other)}) == Transport::COMPLETED &&
             other.bytes == wanted);
  CHECK_THAT(counter(one.engine, "shm.read_bytes") == kSize &&
             counter(one.engine, "shm.write_bytes") == kSize);
}

TEST(a_batch_id_points_at_a_batch_desc) {
  Node one, other;
  // Enough rounds for an id to be used again.
  for (int round = 0; round < 300; ++round) {
    BatchID batch = one.engine.allocateBatchID(3);
    Transport::BatchDesc &desc = Transport::toBatchDesc(batch);
    CHECK_THAT(desc.id == batch && desc.batch_size == 3 && desc.start_timestamp == 0);
    desc.start_timestamp = -7;
    CHECK_OK(one.engine.submitTransfer(batch,
                                       {one.request(kRead, other, 0, 10), one.request(kRead, other, 10, 5)}));
    CHECK_OK(one.engine.submitTransfer(batch, {one.request(kRead, other, 20, 1)}));
    CHECK_THAT(one.engine.submitTransfer(batch, {one.request(kRead, other)}).IsTooManyRequests());
    size_t total = 0;
    for (auto &task : desc.task_list) {
      for (auto *slice : task.slice_list) total += slice->length;
    }
    CHECK_THAT(total == 16 && finish(one.engine, batch).s == Transport::COMPLETED &&
               desc.start_timestamp == -7);
    CHECK_OK(one.engine.freeBatchID(batch));
  }
}

TEST(stale_and_invented_batch_ids_are_errors) {
  Node node, other;
  BatchID freed = node.engine.allocateBatchID(1), foreign = other.engine.allocateBatchID(1);
  CHECK_OK(node.engine.freeBatchID(freed));
  BatchID live = node.engine.allocateBatchID(1);
  for (BatchID bad : {freed, foreign, live + 8, BatchID{0}, BatchID{4096}, INVALID_BATCH_ID}) {
    TransferStatus status{Transport::WAITING, 0};
    CHECK_THAT(node.engine.submitTransfer(bad, {}).IsInvalidArgument());
    CHECK_THAT(node.engine.getTransferStatus(bad, 0, status).IsInvalidArgument() &&
               status.s == Transport::FAILED);
    CHECK_THAT(node.engine.getBatchTransferStatus(bad, status).IsInvalidArgument());
    CHECK_THAT(node.engine.freeBatchID(bad).message().find("not a batch") != std::string::npos);
  }
  TransferStatus status;
  CHECK_THAT(node.engine.getTransferStatus(live, 0, status).IsInvalidArgument());
  CHECK_THAT(finish(node.engine, live).s == Transport::COMPLETED);
  CHECK_OK(node.engine.freeBatchID(live));
}

TEST(many_threads_hold_many_batches) {
  Node one, other;
  std::vector<std::thread> threads;
  for (size_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      std::set<BatchID> open;
      for (size_t i = 0; i < 1000; ++i) {
        BatchID batch = one.engine.allocateBatchID(1);
        CHECK_THAT(open.insert(batch).second);
        CHECK_OK(one.engine.submitTransfer(batch, {one.request(kRead, other, (thread * 1000 + i) * 16, 16)}));
      }
      for (BatchID batch : open) {
        CHECK_THAT(finish(one.engine, batch).transferred_bytes == 16);
        CHECK_OK(one.engine.freeBatchID(batch));
      }
    });
  }
  for (std::thread &thread : threads) thread.join();
  CHECK_THAT(std::equal(&one.bytes[0], &one.bytes[64000], &other.bytes[0]) &&
             counter(one.engine, "batches") == 0);
}

TEST(a_batch_is_busy_and_waiting_until_its_last_task_ends) {
  Remote remote;
  Node node;
  TransferRequest good{kRead, node.bytes.data(), node.engine.openSegment(remote.name),
                       address_of(remote.bytes), kSize};
  TransferRequest bad = good;
  bad.target_offset = 0;
  remote.freeze();
  BatchID batch = node.engine.allocateBatchID(2);
  CHECK_OK(node.engine.submitTransfer(batch, {bad, good}));
  TransferStatus status;
  CHECK_THAT(node.engine.getTransferStatus(batch, 0, status).ok() && status.s == Transport::FAILED);
  CHECK_THAT(node.engine.getBatchTransferStatus(batch, status).ok() && status.s == Transport::WAITING);
  CHECK_THAT(node.engine.freeBatchID(batch).IsBatchBusy());
  remote.thaw();
  CHECK_THAT(finish(node.engine, batch).s == Transport::FAILED && node.bytes == remote.bytes);
  CHECK_SAYS("1 of 2");
  CHECK_OK(node.engine.freeBatchID(batch));
}

TEST(segment_ids_have_64_bits) {
  Node one, other;
  for (const std::string &name : {"127.0.0.1:1"s, ""s, "no name"s, other.name + '\0' + "x"}) {
    CHECK_THAT(one.engine.openSegment(name) == kAllOnes &&
               one.engine.getMetadata()->getSegmentID(name) == kAllOnes);
  }
  TransferRequest request = one.request(kRead, other);
  CHECK_OK(one.engine.CheckSegmentStatus(request.target_id));
  for (SegmentID bad : {request.target_id + (uint64_t{1} << 32), kAllOnes, SegmentID{77}}) {
    BatchID batch = one.engine.allocateBatchID(1);
    TransferRequest astray = request;
    astray.target_id = bad;
    CHECK_THAT(one.engine.submitTransfer(batch, {astray}).IsInvalidArgument());
    CHECK_OK(one.engine.freeBatchID(batch));
    CHECK_THAT(!one.engine.CheckSegmentStatus(bad).ok() &&
               !one.engine.getMetadata()->getSegmentDescByID(bad));
    CHECK_THAT(one.engine.sendNotifyByID(bad, {"a", "b"}) == ERR_METADATA);
    CHECK_THAT(one.engine.probePeerAliveByID(bad) == PeerLiveness::Unreachable);
  }
  CHECK_THAT(one.bytes != other.bytes && one.engine.closeSegment(request.target_id) == 0);
}

TEST(private_memory_is_the_local_side_and_never_the_remote) {
  Node one, other;
  Bytes own = random_bytes();
  CHECK_THAT(one.engine.registerLocalMemory(own.data(), kSize, "segments:4096:0,1", false, false) == 0);
  TransferRequest request = one.request(kWrite, other);
  request.source = own.data();
  CHECK_THAT(transfer(one.engine, {request}) == Transport::COMPLETED && other.bytes == own);
  request = other.request(kRead, one);
  request.target_offset = address_of(own);
  CHECK_THAT(transfer(other.engine, {request}) == Transport::FAILED);
  CHECK_SAYS("Store's disk offload");
  CHECK_THAT(one.engine.unregisterLocalMemory(own.data()) == 0);
}

TEST(registration_gives_mooncakes_codes) {
  Node node;
  Bytes more(300);
  char *start = more.data();
  CHECK_THAT(node.engine.registerLocalMemory(&node.bytes[1], 1) == ERR_ADDRESS_OVERLAPPED);
  CHECK_THAT(node.engine.registerLocalMemory(start, 0) == ERR_INVALID_ARGUMENT);
  CHECK_THAT(node.engine.registerLocalMemory(start, 1, "cpu\0:0"s) == ERR_INVALID_ARGUMENT);
  CHECK_THAT(node.engine.unregisterLocalMemory(start) == ERR_ADDRESS_NOT_REGISTERED);
  CHECK_THAT(node.engine.registerLocalMemoryBatch({{start, 100}, {start + 200, 100}}, "cpu:0") == 0);
  CHECK_THAT(node.engine.checkOverlap(start + 99, 2) && !node.engine.checkOverlap(start + 100, 100));
  CHECK_THAT(node.engine.unregisterLocalMemoryBatch({start, start + 200}) == 0);
  CHECK_THAT(!node.engine.checkOverlap(start, 300));
}

TEST(notices_keep_every_byte) {
  Node one, other;
  TransferMetadata::NotifyDesc notice{"a\0b"s, "\0\xff\n"s};
  CHECK_THAT(one.engine.sendNotifyByName(other.name, notice) == 0);
  CHECK_THAT(one.engine.sendNotifyByID(one.engine.openSegment(other.name), notice) == 0);
  BatchID batch = one.engine.allocateBatchID(1);
  CHECK_THAT(one.engine.submitTransferWithNotify(batch, {}, notice).IsInvalidArgument());
  CHECK_OK(one.engine.submitTransferWithNotify(batch, {one.request(kWrite, other)}, notice));
  CHECK_THAT(finish(one.engine, batch).s == Transport::COMPLETED);
  std::vector<TransferMetadata::NotifyDesc> got{notice};
  CHECK_THAT(other.engine.getNotifies(got) == 0 && other.engine.getMetadata()->getNotifies(got) == 0);
  CHECK_THAT(got.size() == 4);
  for (const auto &each : got) CHECK_THAT(each.name == notice.name && each.notify_msg == notice.notify_msg);
  CHECK_THAT(one.engine.sendNotifyByName("127.0.0.1:1", notice) == ERR_SOCKET);
}

static void check_is_not_running(TransferEngine &engine) {
  char byte;
  TransferStatus status;
  std::vector<TransferMetadata::NotifyDesc> notices;
  std::vector<NicLoadStats> loads;
  CHECK_THAT(engine.registerLocalMemory(&byte, 1) == ERR_INVALID_ARGUMENT);
  CHECK_SAYS("call init first");
  CHECK_THAT(!engine.installTransport("tcp", nullptr) && !engine.getTransport("tcp") && !engine.isTcpOnly());
  CHECK_THAT(!engine.getMetadata() && engine.getLocalIpAndPort().empty() && engine.getRpcPort() == 0);
  CHECK_THAT(engine.openSegment("127.0.0.1:1") == kAllOnes && engine.allocateBatchID(1) == INVALID_BATCH_ID);
  CHECK_THAT(!engine.getTransferStatus(0, 0, status).ok() && !engine.getNicLoadStats(loads).ok());
  CHECK_THAT(engine.getNotifies(notices) < 0 && engine.syncSegmentCache() < 0 &&
             engine.removeLocalSegment("a") < 0);
  CHECK_THAT(engine.showLinks().empty() && !engine.checkOverlap(&byte, 1) && !weir::handle_of(engine));
  CHECK_THAT(engine.freeEngine() == 0);
}

TEST(an_engine_that_is_not_running_refuses_and_can_start) {
  Node other;
  TransferEngine engine;
  check_is_not_running(engine);
  CHECK_THAT(engine.init("nonsense://x", "name") < 0 && engine.init(P2PHANDSHAKE, "bad name") < 0);
  check_is_not_running(engine);
  for (int start = 0; start < 2; ++start) {
    CHECK_THAT(engine.init(P2PHANDSHAKE, "127.0.0.1:0") == 0 && engine.installTransport("tcp", nullptr));
    CHECK_THAT(engine.init(P2PHANDSHAKE, "127.0.0.1:0") < 0);
    CHECK_SAYS("running already");
    CHECK_THAT(engine.getLocalIpAndPort() == "127.0.0.1:" + std::to_string(engine.getRpcPort()));
    Bytes bytes(kSize);
    TransferRequest request{kRead, bytes.data(), engine.openSegment(other.name), address_of(other.bytes),
                            kSize};
    CHECK_THAT(transfer(engine, {request}) == Transport::COMPLETED && bytes == other.bytes);
    BatchID open = engine.allocateBatchID(1);
    CHECK_THAT(engine.freeEngine() == 0 && engine.freeBatchID(open).IsInvalidArgument());
    check_is_not_running(engine);
  }
}

TEST(a_move_takes_the_engine_with_its_batches) {
  Node one, other, third;
  BatchID batch = one.engine.allocateBatchID(1);
  CHECK_OK(one.engine.submitTransfer(batch, {one.request(kRead, other)}));
  TransferEngine moved(std::move(one.engine));
  check_is_not_running(one.engine);
  third.engine = std::move(moved);
  check_is_not_running(moved);
  CHECK_THAT(other.engine.getMetadata()->sendProbe(third.name) < 0);
  TransferEngine &same = third.engine;
  third.engine = std::move(same);
  CHECK_THAT(finish(third.engine, batch).s == Transport::COMPLETED && one.bytes == other.bytes);
  third.engine.freeEngine();
}

TEST(held_metadata_does_not_keep_memory_open) {
  Node user;
  auto lender = std::make_unique<Node>();
  TransferRequest request = user.request(kWrite, *lender);
  auto metadata = lender->engine.getMetadata();
  auto desc = metadata->getSegmentDescByID(LOCAL_SEGMENT_ID);
  lender.reset();
  CHECK_THAT(transfer(user.engine, {request}) == Transport::FAILED);
  CHECK_THAT(desc->buffers.at(0).addr == request.target_offset);
  CHECK_THAT(!metadata->getSegmentDescByID(LOCAL_SEGMENT_ID) && metadata->updateLocalSegmentDesc() < 0);
}

static std::function<void()> before_destroy;

// The linker sends the bridge's call through here.
extern "C" void __real_weir_destroy_transfer_engine(transfer_engine_t engine);
extern "C" void __wrap_weir_destroy_transfer_engine(transfer_engine_t engine) {
  if (auto action = std::exchange(before_destroy, nullptr)) action();
  __real_weir_destroy_transfer_engine(engine);
}

TEST(no_thread_gets_its_memory_back_before_free_engine_has_fenced_it) {
  Remote remote;
  Node node;
  Bytes sink(kSize);
  SegmentID segment = node.engine.openSegment(remote.name);
  remote.freeze();
  BatchID batch = node.engine.allocateBatchID(1);
  TransferRequest request{kRead, sink.data(), segment, address_of(remote.bytes), kSize};
  CHECK_OK(node.engine.submitTransfer(batch, {request}));
  TransferStatus during{Transport::INVALID, 0}, after;
  int unregistered = 1;
  before_destroy = [&] {
    std::thread([&] {
      node.engine.getTransferStatus(batch, 0, during);
      unregistered = node.engine.unregisterLocalMemory(node.bytes.data());
    }).join();
  };
  node.engine.freeEngine();
  CHECK_THAT(during.s == Transport::WAITING && unregistered == 0);
  CHECK_THAT(!node.engine.getTransferStatus(batch, 0, after).ok() && after.s == Transport::FAILED);
}

TEST(transports_are_named_tokens_that_work) {
  Node one, other;
  Transport *tcp = one.engine.getTransport("tcp");
  CHECK_THAT(tcp && one.engine.installTransport(" TCP", nullptr) == tcp && one.engine.isTcpOnly());
  CHECK_THAT(!one.engine.installTransport("cxl", nullptr) && !one.engine.getTransport("cxl"));
  CHECK_SAYS("no transport \"cxl\"");
  CHECK_THAT(one.engine.uninstallTransport("tcp") == 0 && tcp->meta() == one.engine.getMetadata());
  BatchID batch = tcp->allocateBatchID(1);
  CHECK_OK(tcp->submitTransfer(batch, {one.request(kRead, other)}));
  TransferStatus status;
  do CHECK_OK(tcp->getTransferStatus(batch, 0, status));
  while (status.s == Transport::WAITING);
  CHECK_THAT(tcp->freeBatchID(batch).ok() && one.bytes == other.bytes);
  std::vector<NicLoadStats> loads(1);
  CHECK_THAT(one.engine.getNicLoadStats(loads).ok() && loads.empty() && !one.engine.getBaseAddr());
  CHECK_THAT(one.engine.showLinks(true) == R"({"local_nics":[],"topology":{}})" && !one.engine.isUsingTent());
}

TEST(init_installs_what_mooncakes_does) {
  TransferEngine plain, found(true, {"absent0"}), forced, insistent(true, {"absent0"});
  CHECK_THAT(plain.init(P2PHANDSHAKE, "127.0.0.1:0") == 0 && !plain.getTransport("tcp"));
  // With no name, as the Python module does to read the topology.
  CHECK_THAT(found.init(P2PHANDSHAKE, "") == 0 && found.isTcpOnly() && found.numContexts() == 0);
  setenv("MC_FORCE_HCA", "1", 1);
  CHECK_THAT(insistent.init(P2PHANDSHAKE, "127.0.0.1:0") < 0);
  CHECK_SAYS("MC_FORCE_HCA");
  check_is_not_running(insistent);
  setenv("MC_FORCE_TCP", "1", 1);
  CHECK_THAT(forced.init(P2PHANDSHAKE, "127.0.0.1:0") == 0 && forced.isTcpOnly());
}

TEST(graceful_shutdown_may_be_asked_for_before_init) {
  auto has_handler = [] {
    struct sigaction action;
    return sigaction(SIGTERM, nullptr, &action) == 0 && action.sa_handler != SIG_DFL;
  };
  Node unasked;
  TransferEngine engine;
  engine.enableGracefulShutdown();
  CHECK_THAT(!has_handler() && engine.init(P2PHANDSHAKE, "127.0.0.1:0") == 0 && has_handler());
}

TEST(status_is_a_value) {
  Status busy = Status::BatchBusy("later"), copy = busy, moved = std::move(copy);
  CHECK_THAT(moved == busy && moved != Status::BatchBusy("never") && moved != Status::Socket("later"));
  copy = moved;
  std::ostringstream text;
  text << copy << ", " << Status::OK() << ", " << Status::NotImplemented("").code();
  CHECK_THAT(text.str() == "BatchBusy: later, OK, NotImplemented" && static_cast<int>(busy.code()) == 4);
}

TEST(names_split_into_host_and_port) {
  using Split = std::pair<std::string, uint16_t>;
  for (const auto &[name, wanted] :
       std::vector<std::pair<std::string, Split>>{{"a:1", {"a", 1}},
                                                  {"a", {"a", 12001}},
                                                  {"", {"", 12001}},
                                                  {"a:65536", {"a", 12001}},
                                                  {"a:", {"a", 12001}},
                                                  {"::1", {"::1", 12001}},
                                                  {"[::1]", {"::1", 12001}},
                                                  {"[::1]:2", {"::1", 2}},
                                                  {"fe80::1%eth0:3", {"fe80::1%eth0", 3}}}) {
    CHECK_THAT(parseHostNameWithPort(name) == wanted);
  }
  setenv("MC_HANDSHAKE_PORT", "9", 1);
  CHECK_THAT(getDefaultHandshakePort() == 9 && maybeWrapIpV6("::1") == "[::1]" && maybeWrapIpV6("a") == "a");
}

TEST(a_thread_is_bound_to_a_node) {
  std::thread([] {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    CHECK_THAT(sched_setaffinity(0, sizeof cpus, &cpus) == 0 && bindToSocket(9999) == 0);
    cpu_set_t allowed;
    CHECK_THAT(sched_getaffinity(0, sizeof cpus, &cpus) == 0 &&
               !sched_getaffinity(getpid(), sizeof cpus, &allowed));
    bool has_one_node = access("/sys/devices/system/node/node1", F_OK) != 0;
    CHECK_THAT(!has_one_node || CPU_EQUAL(&cpus, &allowed));
  }).join();
}
