#include "harness.h"

#include <sys/prctl.h>
#include <sys/wait.h>

static std::map<std::string, void (*)()> &cases() {
  static std::map<std::string, void (*)()> by_name;
  return by_name;
}

int add_case(const char *name, void (*body)()) { return cases().emplace(name, body).second; }

void fail(const char *file, int line, const char *what) {
  std::cerr << file << ':' << line << ": not true: " << what << "\nlast error: " << weir_last_error() << '\n';
  _exit(1);
}

Bytes random_bytes(size_t size) {
  Bytes bytes(size);
  for (char &byte : bytes) byte = static_cast<char>(SimpleRandom::Get().next(256));
  return bytes;
}

uint64_t address_of(const Bytes &bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); }

Node::Node(const std::string &own_name, const std::string &store) {
  CHECK_THAT(engine.init(store, own_name) == 0);
  CHECK_THAT(engine.installTransport("tcp", nullptr));
  CHECK_THAT(engine.registerLocalMemory(bytes.data(), bytes.size()) == 0);
  name = store == P2PHANDSHAKE ? engine.getLocalIpAndPort() : own_name;
}

TransferRequest Node::request(TransferRequest::OpCode op, Node &target, size_t offset, size_t length) {
  return {op, bytes.data() + offset, engine.openSegment(target.name), address_of(target.bytes) + offset,
          length};
}

Remote::Remote() {
  int ends[2];
  CHECK_THAT(pipe(ends) == 0 && (pid = fork()) >= 0);
  char text[64] = "";
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    Node node;
    CHECK_THAT(node.engine.registerLocalMemory(bytes.data(), bytes.size()) == 0);
    node.name.copy(text, sizeof text - 1);
    CHECK_THAT(write(ends[1], text, sizeof text) == sizeof text);
    for (;;) pause();
  }
  close(ends[1]);
  CHECK_THAT(read(ends[0], text, sizeof text) == sizeof text);
  close(ends[0]);
  name = text;
}

Remote::~Remote() {
  kill(pid, SIGKILL);
  waitpid(pid, nullptr, 0);
}

void Remote::freeze() const {
  CHECK_THAT(kill(pid, SIGSTOP) == 0 && waitpid(pid, nullptr, WUNTRACED) == pid);
}

void Remote::thaw() const { CHECK_THAT(kill(pid, SIGCONT) == 0); }

TransferStatus finish(TransferEngine &engine, BatchID batch) {
  TransferStatus status;
  do CHECK_OK(engine.getBatchTransferStatus(batch, status));
  while (status.s == Transport::WAITING);
  return status;
}

TransferStatusEnum transfer(TransferEngine &engine, const std::vector<TransferRequest> &requests) {
  BatchID batch = engine.allocateBatchID(requests.size());
  CHECK_OK(engine.submitTransfer(batch, requests));
  TransferStatusEnum result = finish(engine, batch).s;
  CHECK_OK(engine.freeBatchID(batch));
  return result;
}

uint64_t counter(TransferEngine &engine, const char *name) {
  uint64_t value = 0;
  CHECK_THAT(weir_counter(weir::handle_of(engine), name, &value) == 0);
  return value;
}

int main(int count, char **arguments) {
  CHECK_THAT(count == 2 && cases().count(arguments[1]));
  cases()[arguments[1]]();
}
