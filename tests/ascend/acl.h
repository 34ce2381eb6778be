// The part of acl_double.cpp that tests call.
#pragma once

#include <cstddef>
#include <cstdint>

// The direction is inferred from the addresses.
constexpr int kAclAnyDirection = 4;

extern "C" {
long aclDoubleCount(const char *name);
void aclDoubleFailCopies(long count);
int aclrtSetDevice(int32_t device);
int aclrtGetCurrentContext(void **context);
int aclrtSetCurrentContext(void *context);
int aclrtMalloc(void **out, size_t size, int policy);
int aclrtFree(void *p);
int aclrtMallocHost(void **out, size_t size);
int aclrtFreeHost(void *p);
int aclrtMemcpy(void *dst, size_t room, const void *src, size_t size, int direction);
int aclrtMemImportFromShareableHandleV2(void *ticket, int type, uint64_t flags, void **out);
int aclrtReserveMemAddress(void **out, size_t size, size_t alignment, void *wanted, uint64_t flags);
int aclrtMapMem(void *p, size_t size, size_t offset, void *handle, uint64_t flags);
}
