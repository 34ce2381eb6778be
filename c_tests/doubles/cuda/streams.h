// Streams.

extern "C" {

int cuStreamCreate(uintptr_t *stream, unsigned flags) {
  IN_CONTEXT;
  NEED(flags <= 1, "bad flags", kInvalidValue);
  driver.streams[*stream = ++driver.last_stream].device = contexts.back();
  queue_of(*stream)->is_blocking = flags == 0;
  driver.counts["streams"]++;
  if (has_fault("leak")) memfd_create("leak", MFD_CLOEXEC);
  return kOk;
}
int cuStreamDestroy_v2(uintptr_t handle) {
  IN_CONTEXT;
  OWN_STREAM(handle);
  NEED(stream->second.queued.empty(), "its copies would run later", kInvalidValue);
  driver.streams.erase(stream);
  driver.counts["streams"]--;
  return kOk;
}
int cuStreamSynchronize(uintptr_t handle) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  OWN_STREAM(handle);
  NEED(!queue_of(handle)->is_blocking, "it would wait for the default stream's kernels", kInvalidValue);
  await_step(hold, after([&](uintptr_t key, const Queue &) { return key == handle || program.shares_queues; }));
  std::vector<Copy> work;
  work.swap(stream->second.queued);
  for (Copy &copy : work) {
    if (has_fault("lose") && (copy.size == 128 || copy.size == 4096))
      copy.size -= resolve(copy.to, 1, false).allocation != nullptr;
    if (has_fault("echo") && copy.size > 65536 && resolve(copy.to, 1, false).allocation)
      driver.echo_at = copy.to, driver.echo = *resolve(copy.from, 1, false).at;
  }
  bool hangs = has_fault("hang") && !work.empty() && resolve(work[0].to, 1, false).allocation;
  hold.unlock();
  while (hangs) pause();
  // So that a copy is nearly always under way when a test cuts in.
  usleep(200);
  for (const Copy &copy : work)
    if (int code = copy.other ? copy.other() : copy_now(copy.to, copy.from, copy.size, false)) return code;
  return kOk;
}

}  // extern "C"
