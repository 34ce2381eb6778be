// What a GPU does for a NIC. It is one that does not order a NIC's writes by itself.

extern "C" {

int cuCtxGetFlags(unsigned *flags) {
  IN_CONTEXT;
  *flags = driver.counts["context_flags"] | /*map host*/ 8;
  return kOk;
}
#if CUDA_VERSION >= 12010
int cuCtxSetFlags(unsigned flags) {
  IN_CONTEXT;
  NEED(flags <= 0xff && !(flags & 8), "bad flags", kInvalidValue);
  driver.counts["context_flags"] = flags;
  return kOk;
}
#endif
int cuFlushGPUDirectRDMAWrites(int target, int scope) {
  IN_CONTEXT;
  NEED(target == 0 && (scope == 100 || scope == 200), "bad target or scope", kInvalidValue);
  driver.counts["flushes"]++;
  return kOk;
}

}  // extern "C"
