// What the C++ cases share. program_cases.py finds them by their macros, and runs each in a process of its
// own.
#ifndef HARNESS_H
#define HARNESS_H

#include <signal.h>
#include <transfer_engine.h>

using namespace mooncake;

#define TEST(name)                                        \
  static void test_##name();                              \
  static int added_##name = add_case(#name, test_##name); \
  static void test_##name()
// Gets an HTTP metadata server, in TEST_STORE and TEST_STORE_PID.
#define TEST_WITH_STORE(name) TEST(name)
// Runs where rxe0 and rxe1 exist.
#define TEST_ON_RDMA(name) TEST(name)
int add_case(const char *name, void (*body)());

#define CHECK_THAT(...) ((__VA_ARGS__) ? void() : fail(__FILE__, __LINE__, #__VA_ARGS__))
#define CHECK_OK(status) CHECK_THAT((status).ok())
#define CHECK_SAYS(words) CHECK_THAT(std::strstr(weir_last_error(), words))
[[noreturn]] void fail(const char *file, int line, const char *what);

constexpr uint64_t kAllOnes = UINT64_MAX;
constexpr size_t kSize = 1 << 16;
constexpr auto kRead = TransferRequest::READ, kWrite = TransferRequest::WRITE;

using Bytes = std::vector<char>;
Bytes random_bytes(size_t size = kSize);
uint64_t address_of(const Bytes &bytes);

// A running engine with one region.
struct Node {
  explicit Node(const std::string &own_name = "127.0.0.1:0", const std::string &store = P2PHANDSHAKE);
  TransferRequest request(TransferRequest::OpCode op, Node &target, size_t offset = 0, size_t length = kSize);

  Bytes bytes = random_bytes();
  TransferEngine engine;
  std::string name;
};

// A Node in a process of its own, so that it can be frozen. Make it before any engine of this process.
struct Remote {
  Remote();
  ~Remote();
  void freeze() const;
  void thaw() const;

  pid_t pid;
  // A copy of what its region started with.
  Bytes bytes = random_bytes();
  std::string name;
};

// Polls until the batch has ended.
TransferStatus finish(TransferEngine &engine, BatchID batch);
// In a batch of its own, which it frees.
TransferStatusEnum transfer(TransferEngine &engine, const std::vector<TransferRequest> &requests);
uint64_t counter(TransferEngine &engine, const char *name);

#endif
