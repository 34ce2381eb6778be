// Devices and contexts.

extern "C" {

long cudaDoubleCount(const char *name) {
  std::lock_guard hold(driver.lock);
  return driver.counts[name];
}

int cuInit(unsigned) {
  std::lock_guard hold(driver.lock);
  driver.started = true;
  return kOk;
}
int cuGetErrorName(int code, const char **name) {
  *name = code == kInvalidValue ? "CUDA_ERROR_INVALID_VALUE" : nullptr;
  return *name ? kOk : kInvalidValue;
}
int cuDeviceGetCount(int *count) {
  STARTED;
  *count = kDevices;
  return kOk;
}
int cuDeviceGet(int *device, int ordinal) {
  STARTED;
  NEED(ordinal >= 0 && ordinal < kDevices, "no such device", kInvalidDevice);
  *device = ordinal;
  return kOk;
}
int cuDevicePrimaryCtxRetain(int **context, int device) {
  STARTED;
  ++*(*context = &driver.retained[device]);
  driver.counts["retained"]++;
  return kOk;
}
int cuDevicePrimaryCtxRelease_v2(int device) {
  STARTED;
  NEED(driver.retained[device] > 0, "it is not retained", kInvalidContext);
  driver.retained[device]--;
  driver.counts["retained"]--;
  return kOk;
}
int cuCtxPushCurrent_v2(int *context) {
  STARTED;
  NEED(context >= driver.retained && context < driver.retained + kDevices, "not a context", kInvalidContext);
  contexts.push_back(static_cast<int>(context - driver.retained));
  return kOk;
}
int cuCtxPopCurrent_v2(int **context) {
  IN_CONTEXT;
  if (context) *context = &driver.retained[contexts.back()];
  contexts.pop_back();
  return kOk;
}
int cuCtxGetCurrent(int **context) {
  STARTED;
  *context = contexts.empty() ? nullptr : &driver.retained[contexts.back()];
  return kOk;
}
int cuCtxSynchronize() { return kOk; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
  std::swap(*mode, capture_mode);
  return kOk;
}

}  // extern "C"
