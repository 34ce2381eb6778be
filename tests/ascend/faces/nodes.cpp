// Buffers, and engines in this process and in others.

#include <netinet/in.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "harness.h"

Bytes Pattern(size_t size, unsigned seed) {
  // The period is prime, so that a misplaced block never matches.
  Bytes bytes(std::min<size_t>(size, 65521), 0);
  for (char &byte : bytes) byte = (seed = seed * 1664525 + 1013904223) >> 24;
  while (bytes.size() < size) bytes += bytes;
  bytes.resize(size);
  return bytes;
}

std::string FreeName(const char *host) {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t length = sizeof address;
  CHECK_EQ(bind(probe, (sockaddr *)&address, length), 0);
  CHECK_EQ(getsockname(probe, (sockaddr *)&address, &length), 0);
  close(probe);
  return host + (":" + std::to_string(ntohs(address.sin_port)));
}

Buffer::Buffer(Kind kind, size_t size, unsigned seed) : kind(kind), size(size) {
  void *memory = kind == kPageable ? malloc(size) : nullptr;
  if (!memory) CHECK_EQ(kind == kDevice ? aclrtMalloc(&memory, size, 0) : aclrtMallocHost(&memory, size), 0);
  address = uintptr_t(memory);
  Write(Pattern(size, seed));
}

Buffer::~Buffer() {
  if (kind == kPageable) {
    free((void *)address);
  } else {
    CHECK_EQ(kind == kDevice ? aclrtFree((void *)address) : aclrtFreeHost((void *)address), 0);
  }
}

Bytes Buffer::Read() const {
  Bytes bytes(size, 0);
  CHECK_EQ(aclrtMemcpy(bytes.data(), size, (void *)address, size, kAclAnyDirection), 0);
  return bytes;
}

void Buffer::Write(const Bytes &bytes) {
  CHECK_EQ(aclrtMemcpy((void *)address, size, bytes.data(), bytes.size(), kAclAnyDirection), 0);
}

Node::Node(const std::string &name, const Options &options) : name(name) {
  CHECK_EQ(Initialize(name.c_str(), options), SUCCESS);
}

MemHandle Node::Register(const Buffer &buffer) {
  MemHandle handle = nullptr;
  // As TENT does, which takes pageable memory for a device's.
  const MemType type = buffer.kind == kPinned ? MEM_HOST : MEM_DEVICE;
  CHECK_EQ(RegisterMem({buffer.address, buffer.size}, type, handle), SUCCESS);
  CHECK(handle);
  return handle;
}

TransferReq Node::Start(const std::string &peer, TransferOp op, const Descs &descs) {
  TransferReq request = nullptr;
  CHECK_EQ(TransferAsync(peer.c_str(), op, descs, TransferArgs(), request), SUCCESS);
  CHECK(request);
  return request;
}

TransferStatus Node::Finish(TransferReq request) {
  for (TransferStatus state;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    CHECK_EQ(GetTransferStatus(request, state), SUCCESS);
    if (state != TransferStatus::WAITING) return state;
  }
}

Status Node::Move(bool async, const std::string &peer, TransferOp op, const Descs &descs, int32_t ms) {
  if (!async) return TransferSync(peer.c_str(), op, descs, ms);
  const TransferStatus state = Finish(Start(peer, op, descs));
  CHECK(state != TransferStatus::TIMEOUT);
  return state == TransferStatus::COMPLETED ? SUCCESS : FAILED;
}

namespace {

struct Question {
  long what, argument;
};

void Send(int socket, const void *data, size_t size) { CHECK_EQ(send(socket, data, size, MSG_NOSIGNAL), size); }

bool Receive(int socket, void *data, size_t size) {
  for (ssize_t got; size; data = (char *)data + got, size -= got)
    if ((got = recv(socket, data, size, 0)) <= 0) return false;
  return true;
}

}  // namespace

Target::Target(Kind kind, size_t size, const std::string &name) : name(name), size(size) {
  int pair[2];
  CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair), 0);
  const std::string kind_text = std::to_string(kind), size_text = std::to_string(size);
  if ((pid_ = fork()) == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(pair[1], STDIN_FILENO);
    execl("/proc/self/exe", "target", "--target", name.c_str(), kind_text.c_str(), size_text.c_str(), nullptr);
    _exit(127);
  }
  close(pair[1]);
  socket_ = pair[0];
  address = Ask('a');
}

int Target::Serve(char **arguments) {
  CHECK_EQ(aclrtSetDevice(1), 0);
  Buffer buffer(Kind(std::stoi(arguments[1])), std::stoul(arguments[2]), 2);
  Node node(arguments[0]);
  node.Register(buffer);
  for (Question question; Receive(STDIN_FILENO, &question, sizeof question);) {
    if (question.what == 'f') aclDoubleFailCopies(question.argument);
    const long answer = question.what == 'a' ? buffer.address : aclDoubleCount("copy_calls");
    Send(STDIN_FILENO, &answer, sizeof answer);
    if (question.what == 'r') Send(STDIN_FILENO, buffer.Read().data(), buffer.size);
  }
  return 0;
}

long Target::Ask(char what, long argument) {
  const Question question{what, argument};
  Send(socket_, &question, sizeof question);
  long answer;
  CHECK(Receive(socket_, &answer, sizeof answer));
  return answer;
}

Bytes Target::Read() {
  Ask('r');
  Bytes bytes(size, 0);
  CHECK(Receive(socket_, bytes.data(), size));
  return bytes;
}

long Target::CopyCalls() { return Ask('c'); }

void Target::FailCopies(long count) { Ask('f', count); }

void Target::Freeze() {
  kill(pid_, SIGSTOP);
  CHECK_EQ(waitpid(pid_, nullptr, WUNTRACED), pid_);
}

void Target::Thaw() { kill(pid_, SIGCONT); }

void Target::Kill() {
  kill(pid_, SIGKILL);
  CHECK_EQ(waitpid(pid_, nullptr, 0), pid_);
  pid_ = 0;
}

Target::~Target() {
  close(socket_);
  if (!pid_) return;
  Thaw();
  int status = -1;
  waitpid(pid_, &status, 0);
  CHECK_EQ(status, 0);
}
