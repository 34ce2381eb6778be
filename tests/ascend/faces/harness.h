// Cases for one face, chosen at build time: adxl::AdxlEngine, or hixl::Hixl under FACE_HIXL.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "../acl.h"

#ifdef FACE_HIXL
#include <hixl/hixl.h>
using namespace hixl;
using Engine = Hixl;
#else
#include "../adxl.h"
using namespace adxl;
using Engine = AdxlEngine;
#endif

constexpr size_t KiB = 1024, MiB = KiB * KiB;
// For calls that should end long before it.
constexpr int32_t kLong = 60000;

// Where a case runs: only once, since no link matters to it; on each link of this machine; or on RDMA too.
enum Reach { kOnce, kLocalLinks, kEveryLink };

struct Case {
  Case(const char *title, Reach reach, void (*body)());
};

#define CASE(name, reach)                     \
  void name();                                \
  const Case name##_case(#name, reach, name); \
  void name()

[[noreturn]] void Fail(const char *file, int line, const std::string &why);

#define CHECK(condition) ((condition) ? void() : Fail(__FILE__, __LINE__, #condition))
#define CHECK_EQ(actual, wanted)                                                         \
  do {                                                                                   \
    const long long found_ = (long long)(actual);                                        \
    if (found_ != (long long)(wanted))                                                   \
      Fail(__FILE__, __LINE__, #actual " is " + std::to_string(found_) + ", not " #wanted); \
  } while (false)

// "shm", "tcp" or "rdma".
extern std::string link_name;

// Weir's warnings and errors in this process since the last call.
std::vector<std::string> TakeWarnings();
// Whether those are exactly one line, which contains `cause`.
bool LoggedOnce(const std::string &cause);
// The bytes that `link` carried for the engines that this process has finalized.
size_t BytesCarried(const std::string &link);

class Stopwatch {
 public:
  long Milliseconds() const { return (Clock::now() - began_) / std::chrono::milliseconds(1); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point began_ = Clock::now();
};

enum Kind { kPageable, kPinned, kDevice };
using Bytes = std::string;
using Descs = std::vector<TransferOpDesc>;
using Options = std::map<AscendString, AscendString>;

Bytes Pattern(size_t size, unsigned seed);
std::string FreeName(const char *host = "127.0.0.1");

// Memory that starts as a pattern.
struct Buffer {
  Buffer(Kind kind, size_t size, unsigned seed = 1);
  Buffer(const Buffer &) = delete;
  ~Buffer();
  Bytes Read() const;
  void Write(const Bytes &bytes);

  const Kind kind;
  const size_t size;
  uintptr_t address;
};

// A running engine.
struct Node : Engine {
  explicit Node(const std::string &name = FreeName(), const Options &options = {{"AutoConnect", "1"}});
  MemHandle Register(const Buffer &buffer);
  TransferReq Start(const std::string &peer, TransferOp op, const Descs &descs);
  TransferStatus Finish(TransferReq request);
  // Either way of moving bytes. A request that fails gives FAILED.
  Status Move(bool async, const std::string &peer, TransferOp op, const Descs &descs, int32_t ms = kLong);

  const std::string name;
};

// Another process, with a node and one registered buffer of pattern 2.
class Target {
 public:
  Target(Kind kind, size_t size, const std::string &name = FreeName());
  Target(const Target &) = delete;
  ~Target();
  Bytes Read();
  long CopyCalls();
  void FailCopies(long count);
  void Freeze();
  void Thaw();
  void Kill();
  // The process's `main`.
  static int Serve(char **arguments);

  const std::string name;
  const size_t size;
  uintptr_t address;

 private:
  long Ask(char question, long argument = 0);
  pid_t pid_;
  int socket_;
};
