// A test double of the Ascend runtime: enough for Mooncake's NPU wheel and an ADXL library.
//
//   c++ -std=c++17 -O1 -shared -fPIC -pthread acl_double.cpp -o libascendcl.so
//
// It is strict on purpose, so that code which passes here relies on little:
//  - A device address faults when the CPU (or a system call) touches it. The bytes live in a
//    hidden mapping that only the aclrtMemcpy* calls reach.
//  - A thread needs a current context (aclrtSetDevice or aclrtSetCurrentContext), and a new thread
//    has none. A stream works only under the context that made it.
//  - A copy must name the right direction and stay inside one live allocation.
//  - aclrtMemcpyAsync moves nothing until its stream is synchronised.
//  - aclrtMemcpyBatch takes up to 4096 entries, host to device or device to host.
//  - An address that was freed, closed or unmapped stays unusable; it is never handed out again.
// Each refusal prints a line that starts with "acl_double: refused" (the first 20 in a process).
// It says nothing about the speed of real hardware: count calls instead of timing them.
//
// Counters: long aclDoubleCount(const char *name), where name is an ACL function or one of
//   copy_calls, copy_entries, copy_bytes, refused, refused_copies, async_unpinned.
// Faults: void aclDoubleFailCopies(long n) fails the next n copy entries; -1 fails all until told 0.
// Settings:
//   ACL_DOUBLE_DEVICES=N     number of devices (2)
//   ACL_DOUBLE_NO_BATCH=1    aclrtMemcpyBatch answers "feature not supported"
//   ACL_DOUBLE_NO_FABRIC=1   so does aclrtMallocPhysical
//   ACL_DOUBLE_FAIL_COPY=N   the Nth copy entry of the process fails
//
// Signatures, layouts and enum values are those that Mooncake's sources and binaries show. Values
// marked "ours" are inventions of this file: do not depend on them.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int kOk = 0, kNotSupported = 207000;
constexpr int kBadArgument = 900001, kNoContext = 900002, kInjected = 900003;  // ours
enum Place : uint32_t { kHost = 0, kDevice = 1, kUnknown = 2 /* ours */ };
enum Direction { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice, kInferred };
constexpr size_t kHugePage = 2u << 20, kBatchLimit = 4096, kFabricHandleBytes = 128;
constexpr int kMaxDevices = 16;

struct Location {
    uint32_t id, type;
};
struct BatchAttr {
    Location dst, src;
    uint8_t reserved[16];
};

// Pages that another process can open by (pid, fd).
struct Pages {
    int fd;
    size_t size;
    char *view;
    Pages(int fd, size_t size, char *view) : fd(fd), size(size), view(view) {}
    ~Pages() {
        munmap(view, size);
        close(fd);
    }
};

struct Range {
    size_t size;
    Place place;
    int device;
    std::shared_ptr<Pages> pages;  // null for pinned host memory
    size_t offset = 0;
    bool live = true;
};

struct Copy {
    void *dst;
    const void *src;
    size_t size;
    int direction;
};
struct Stream {
    int device;
    std::vector<Copy> queued;
    std::mutex draining;
};

struct Runtime {
    std::recursive_mutex lock;
    std::map<std::string, long, std::less<>> counts;
    std::map<uintptr_t, Range> ranges;
    std::map<void *, size_t> reserved;
    std::map<void *, std::shared_ptr<Pages>> physical;
    std::map<void *, std::shared_ptr<Stream>> streams;
    std::multimap<std::string, void *> imported;
    char contexts[kMaxDevices];
    uintptr_t next_handle = 0x1000;
    long copies_to_fail = 0;
};
Runtime &rt() {
    static auto *state = new Runtime;  // never destroyed: callers still run during exit
    return *state;
}
using Hold = std::lock_guard<std::recursive_mutex>;

thread_local int t_device = -1;
thread_local char t_error[160];

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? atol(text) : otherwise;
}
int device_count() {
    static const long n = setting("ACL_DOUBLE_DEVICES", 2);
    return n < kMaxDevices ? n : kMaxDevices;
}
long count(const char *name, long by = 1) {
    Hold hold(rt().lock);
    auto it = rt().counts.find(name);
    if (it == rt().counts.end()) it = rt().counts.emplace(name, 0).first;
    return it->second += by;
}
int refuse(const char *call, const char *why, int code = kBadArgument) {
    snprintf(t_error, sizeof t_error, "%s: %s", call, why);
    if (strstr(call, "Memcpy")) count("refused_copies");
    if (count("refused") <= 20) fprintf(stderr, "acl_double: refused %s\n", t_error);
    return code;
}

#define COUNTED count(__func__)
#define IN_CONTEXT \
    COUNTED;       \
    if (t_device < 0) return refuse(__func__, "this thread has no current context", kNoContext)
#define LOCKED Hold hold(rt().lock)
#define NEED(condition, why) \
    if (!(condition)) return refuse(__func__, why)

// Untouchable addresses on a huge-page boundary, with an untouchable margin on both sides.
char *reserve(size_t size) {
    void *p = mmap(nullptr, size + 3 * kHugePage, PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (p == MAP_FAILED) return nullptr;
    return (char *)(((uintptr_t)p + 2 * kHugePage - 1) & ~(kHugePage - 1));
}
void seal(void *p, size_t size) {
    mmap(p, size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}
std::shared_ptr<Pages> adopt(int fd, size_t size) {
    if (fd < 0) return nullptr;
    void *view = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (view != MAP_FAILED) return std::make_shared<Pages>(fd, size, (char *)view);
    close(fd);
    return nullptr;
}
std::shared_ptr<Pages> new_pages(size_t size) {
    int fd = memfd_create("acl_double", MFD_CLOEXEC);
    if (fd >= 0 && ftruncate(fd, size) != 0) {
        close(fd);
        return nullptr;
    }
    return adopt(fd, size);
}
void write_ticket(char *out, size_t room, const Pages &pages, size_t offset, size_t size) {
    memset(out, 0, room);
    snprintf(out, room, "%x %x %zx %zx %zx", getpid(), pages.fd, pages.size, offset, size);
}
std::shared_ptr<Pages> redeem(const char *ticket, size_t &offset, size_t &size) {
    unsigned pid, fd;
    size_t whole;
    if (sscanf(ticket, "%x %x %zx %zx %zx", &pid, &fd, &whole, &offset, &size) != 5) return nullptr;
    char path[64];
    snprintf(path, sizeof path, "/proc/%u/fd/%u", pid, fd);
    return adopt(open(path, O_RDWR | O_CLOEXEC), whole);
}
void *new_handle() { return (void *)(rt().next_handle += 16); }

std::pair<const uintptr_t, Range> *find(const void *p) {
    auto it = rt().ranges.upper_bound((uintptr_t)p);
    if (it == rt().ranges.begin()) return nullptr;
    --it;
    return (uintptr_t)p - it->first < it->second.size ? &*it : nullptr;
}
int retire(const char *call, void *p, Place place) {
    Hold hold(rt().lock);
    auto it = rt().ranges.find((uintptr_t)p);
    if (it == rt().ranges.end() || !it->second.live || it->second.place != place)
        return refuse(call, "not the start of a live allocation of this kind");
    it->second.live = false;
    it->second.pages.reset();
    seal(p, it->second.size);
    return kOk;
}

// One end of a copy, translated to an address that the CPU can use.
struct End {
    char *at;
    Place place = kUnknown;
    std::shared_ptr<Pages> keep = nullptr;
    const char *problem = nullptr;
};
End resolve(const void *p, size_t size) {
    Hold hold(rt().lock);
    End end{(char *)p};
    auto *hit = find(p);
    if (!hit) {
        if (!p) end.problem = "null address";
        return end;
    }
    const Range &range = hit->second;
    size_t into = (uintptr_t)p - hit->first;
    end.place = range.place;
    if (!range.live)
        end.problem = "the memory was freed, closed or unmapped";
    else if (size > range.size - into)
        end.problem = "the copy runs past the end of its allocation";
    else if ((end.keep = range.pages))
        end.at = range.pages->view + range.offset + into;
    return end;
}
bool told_to_fail() {
    Hold hold(rt().lock);
    long &left = rt().copies_to_fail;
    return left < 0 || (left > 0 && left--);
}
int run_copy(const char *call, const Copy &copy, bool check_only = false) {
    if (copy.size == 0) return kOk;
    End dst = resolve(copy.dst, copy.size), src = resolve(copy.src, copy.size);
    if (dst.problem || src.problem) return refuse(call, dst.problem ? dst.problem : src.problem);
    int actual = (src.place == kDevice ? 2 : 0) + (dst.place == kDevice ? 1 : 0);
    if (copy.direction != kInferred && copy.direction != actual)
        return refuse(call, "the direction does not match the addresses");
    if (check_only) {
        if (dst.place == kUnknown || src.place == kUnknown) count("async_unpinned");
        return kOk;
    }
    static const long doomed = setting("ACL_DOUBLE_FAIL_COPY", 0);
    if (count("copy_entries") == doomed || told_to_fail())
        return refuse(call, "injected failure", kInjected);
    count("copy_bytes", copy.size);
    memmove(dst.at, src.at, copy.size);
    return kOk;
}

std::shared_ptr<Stream> own_stream(void *handle) {
    Hold hold(rt().lock);
    auto it = rt().streams.find(handle);
    return it != rt().streams.end() && it->second->device == t_device ? it->second : nullptr;
}
int make_stream(void **out) {
    Hold hold(rt().lock);
    (rt().streams[*out = new_handle()] = std::make_shared<Stream>())->device = t_device;
    return kOk;
}
int drain(const char *call, void *handle, bool run) {
    auto stream = own_stream(handle);
    if (!stream) return refuse(call, "not a stream of the current context");
    std::lock_guard<std::mutex> one_at_a_time(stream->draining);
    std::vector<Copy> work;
    {
        Hold hold(rt().lock);
        work.swap(stream->queued);
    }
    if (run)
        for (const Copy &copy : work)
            if (int code = run_copy("aclrtMemcpyAsync", copy)) return code;
    return kOk;
}

}  // namespace

extern "C" {

long aclDoubleCount(const char *name) { return count(name, 0); }
void aclDoubleFailCopies(long n) {
    LOCKED;
    rt().copies_to_fail = n;
}

// Devices and contexts.

int aclInit(const char *) { return COUNTED, kOk; }
int aclFinalize() { return COUNTED, kOk; }
const char *aclGetRecentErrMsg() { return t_error; }
const char *aclrtGetSocName() { return "AscendDouble"; }
int aclrtGetDeviceCount(uint32_t *n) { return COUNTED, *n = device_count(), kOk; }
int aclrtGetPhyDevIdByLogicDevId(int32_t id, int32_t *out) { return COUNTED, *out = id, kOk; }
int aclrtGetLogicDevIdByUserDevId(int32_t id, int32_t *out) { return COUNTED, *out = id, kOk; }
int aclrtSetDevice(int32_t device) {
    COUNTED;
    NEED(device >= 0 && device < device_count(), "no such device");
    t_device = device;
    return kOk;
}
int aclrtResetDevice(int32_t device) {
    COUNTED;
    if (device == t_device) t_device = -1;
    return kOk;
}
int aclrtGetDevice(int32_t *device) {
    IN_CONTEXT;
    *device = t_device;
    return kOk;
}
int aclrtGetCurrentContext(void **context) {
    IN_CONTEXT;
    *context = &rt().contexts[t_device];
    return kOk;
}
int aclrtSetCurrentContext(void *context) {
    COUNTED;
    uintptr_t device = (uintptr_t)context - (uintptr_t)rt().contexts;
    NEED(device < (uintptr_t)device_count(), "not a context");
    t_device = device;
    return kOk;
}

// Memory.

int aclrtMalloc(void **out, size_t size, int /* policy */) {
    IN_CONTEXT;
    auto pages = new_pages(size);
    NEED(pages && (*out = reserve(size)), "cannot allocate");
    LOCKED;
    rt().ranges[(uintptr_t)*out] = {size, kDevice, t_device, pages};
    return kOk;
}
int aclrtFree(void *p) {
    IN_CONTEXT;
    return retire(__func__, p, kDevice);
}
int aclrtMallocHost(void **out, size_t size) {
    IN_CONTEXT;
    NEED(size && (*out = reserve(size)) && mprotect(*out, size, PROT_READ | PROT_WRITE) == 0,
         "cannot allocate");
    LOCKED;
    rt().ranges[(uintptr_t)*out] = {size, kHost, 0, nullptr};
    return kOk;
}
int aclrtFreeHost(void *p) {
    IN_CONTEXT;
    return retire(__func__, p, kHost);
}
int aclrtHostRegister(void *p, uint64_t, int, void **device_view) {
    IN_CONTEXT;
    *device_view = p;
    return kOk;
}
int aclrtHostUnregister(void *) { return COUNTED, kOk; }
int aclrtPointerGetAttributes(const void *p, void *attributes) {
    IN_CONTEXT;
    LOCKED;
    auto *hit = find(p);
    Location where{0, kUnknown};
    if (hit && hit->second.live) where = {(uint32_t)hit->second.device, hit->second.place};
    memset(attributes, 0, 32);  // the room that Mooncake's binaries leave for it
    memcpy(attributes, &where, sizeof where);
    return kOk;
}

// Copies and streams.

int aclrtMemcpy(void *dst, size_t room, const void *src, size_t size, int direction) {
    IN_CONTEXT;
    count("copy_calls");
    NEED(size <= room, "the destination is too small");
    return run_copy(__func__, {dst, src, size, direction});
}
int aclrtMemcpyAsync(void *dst, size_t room, const void *src, size_t size, int direction,
                     void *handle) {
    IN_CONTEXT;
    count("copy_calls");
    NEED(size <= room, "the destination is too small");
    auto stream = own_stream(handle);
    NEED(stream, "not a stream of the current context");
    Copy copy{dst, src, size, direction};
    if (int code = run_copy(__func__, copy, true)) return code;
    LOCKED;
    stream->queued.push_back(copy);
    return kOk;
}
// attrs[k] applies from entry first[k] up to the entry before first[k + 1].
int aclrtMemcpyBatch(void **dsts, size_t *rooms, void **srcs, size_t *sizes, size_t n,
                     BatchAttr *attrs, size_t *first, size_t n_attrs, size_t *failed_at) {
    IN_CONTEXT;
    static const bool absent = setting("ACL_DOUBLE_NO_BATCH", 0);
    if (absent) return kNotSupported;
    count("copy_calls");
    NEED(n >= 1 && n <= kBatchLimit, "a batch has 1 to 4096 entries");
    NEED(n_attrs >= 1 && n_attrs <= n && first[0] == 0 && failed_at, "bad attribute list");
    for (size_t i = 0, k = 0; i < n; i++) {
        if (k + 1 < n_attrs && first[k + 1] == i) k++;
        *failed_at = i;
        bool up = attrs[k].dst.type == kDevice, down = attrs[k].src.type == kDevice;
        NEED(up != down, "a batch copies between host and device only");
        NEED(sizes[i] <= rooms[i], "the destination is too small");
        Copy copy{dsts[i], srcs[i], sizes[i], up ? kHostToDevice : kDeviceToHost};
        if (int code = run_copy(__func__, copy)) return code;
    }
    *failed_at = SIZE_MAX;
    return kOk;
}
int aclrtCreateStream(void **out) {
    IN_CONTEXT;
    return make_stream(out);
}
int aclrtCreateStreamWithConfig(void **out, uint32_t /* priority */, uint32_t /* flags */) {
    IN_CONTEXT;
    return make_stream(out);
}
int aclrtSynchronizeStream(void *stream) {
    IN_CONTEXT;
    return drain(__func__, stream, true);
}
int aclrtSynchronizeStreamWithTimeout(void *stream, int32_t /* ms */) {
    IN_CONTEXT;
    return drain(__func__, stream, true);
}
int aclrtStreamAbort(void *stream) {
    IN_CONTEXT;
    return drain(__func__, stream, false);
}
int aclrtDestroyStream(void *stream) {
    IN_CONTEXT;
    LOCKED;
    NEED(rt().streams.erase(stream), "not a stream");
    return kOk;
}

// Device memory shared between processes.

int aclrtIpcMemGetExportKey(void *p, size_t size, char *key, size_t room, uint64_t /* flags */) {
    IN_CONTEXT;
    LOCKED;
    End end = resolve(p, size);
    NEED(end.place == kDevice && !end.problem, "not live device memory");
    write_ticket(key, room, *end.keep, end.at - end.keep->view, size);
    return kOk;
}
int aclrtIpcMemImportByKey(void **out, const char *key, uint64_t /* flags */) {
    IN_CONTEXT;
    size_t offset, size;
    auto pages = redeem(key, offset, size);
    NEED(pages && (*out = reserve(size)), "unknown key");
    LOCKED;
    rt().ranges[(uintptr_t)*out] = {size, kDevice, t_device, pages, offset};
    rt().imported.emplace(key, *out);
    return kOk;
}
int aclrtIpcMemClose(const char *key) {
    IN_CONTEXT;
    LOCKED;
    auto it = rt().imported.find(key);
    NEED(it != rt().imported.end(), "the key is not open");
    void *p = it->second;
    rt().imported.erase(it);
    return retire(__func__, p, kDevice);
}

// Fabric memory: pages, addresses and the mapping between them are separate objects.
// The pages are always host pages, which is all that Mooncake asks for.

int aclrtMemGetAllocationGranularity(void *, int, size_t *out) {
    return COUNTED, *out = kHugePage, kOk;
}
int aclrtMallocPhysical(void **out, size_t size, const void * /* properties */, uint64_t) {
    IN_CONTEXT;
    if (setting("ACL_DOUBLE_NO_FABRIC", 0)) return kNotSupported;
    auto pages = new_pages(size);
    NEED(pages, "cannot allocate");
    LOCKED;
    rt().physical[*out = new_handle()] = pages;
    return kOk;
}
int aclrtFreePhysical(void *handle) {
    IN_CONTEXT;
    LOCKED;
    NEED(rt().physical.erase(handle), "not a handle");
    return kOk;
}
int aclrtReserveMemAddress(void **out, size_t size, size_t, void *, uint64_t) {
    IN_CONTEXT;
    NEED(size && (*out = reserve(size)), "cannot reserve");
    LOCKED;
    rt().reserved[*out] = size;
    return kOk;
}
int aclrtReleaseMemAddress(void *p) {
    IN_CONTEXT;
    LOCKED;
    auto *hit = find(p);
    NEED(!hit || !hit->second.live, "still mapped");
    NEED(rt().reserved.erase(p), "not reserved");
    return kOk;
}
int aclrtMapMem(void *p, size_t size, size_t offset, void *handle, uint64_t) {
    IN_CONTEXT;
    LOCKED;
    auto room = rt().reserved.find(p);
    auto pages = rt().physical.find(handle);
    NEED(room != rt().reserved.end() && size <= room->second, "not reserved");
    NEED(pages != rt().physical.end() && offset + size <= pages->second->size, "bad handle or size");
    NEED(mmap(p, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, pages->second->fd, offset) == p,
         "cannot map");
    rt().ranges[(uintptr_t)p] = {size, kHost, 0, pages->second, offset};
    return kOk;
}
int aclrtUnmapMem(void *p) {
    IN_CONTEXT;
    return retire(__func__, p, kHost);
}
int aclrtMemSetAccess(void *, size_t, void *, size_t) {
    IN_CONTEXT;
    return kOk;
}
int aclrtMemExportToShareableHandleV2(void *handle, uint64_t, int, void *out) {
    IN_CONTEXT;
    LOCKED;
    auto it = rt().physical.find(handle);
    NEED(it != rt().physical.end(), "not a handle");
    write_ticket((char *)out, kFabricHandleBytes, *it->second, 0, it->second->size);
    return kOk;
}
int aclrtMemImportFromShareableHandleV2(void *ticket, int, uint64_t, void **out) {
    IN_CONTEXT;
    size_t offset, size;
    auto pages = redeem(std::string((char *)ticket, kFabricHandleBytes).c_str(), offset, size);
    NEED(pages, "unknown shareable handle");
    LOCKED;
    rt().physical[*out = new_handle()] = pages;
    return kOk;
}

}  // extern "C"
