// A test double of libcuda.so.1, written from NVIDIA's driver API reference.
//
// It is strict on purpose, so that code which passes here relies on little:
//  - A device address faults when the CPU or a system call touches it, and is never handed out twice.
//  - Calls need cuInit and a current context, which is a stack for each thread.
//  - A stream works only under its own context, must not block on the default stream, and moves nothing
//    until it is synchronised. Another thread is taken to be capturing a graph all the time.
//  - An asynchronous copy stays inside one live allocation, and its host end is page-locked.
//  - No two copies of a batch write the same byte.
//  - A kernel reaches only what is mapped for its context, and only with aligned accesses: see kernels.h.
// Each refusal prints a line. It says nothing of speed.
//
// -DCUDA_VERSION=12000, 12080 or 13000 chooses the form of the batch call: none, the first or the second.
// long cudaDoubleCount(name) reads copy_calls, look_ups, refused, streams, events, modules, queries, pinned_bytes,
// handles, reserved_bytes or retained.
// cudaDoubleSetBusy(1) makes the default stream look busy until cudaDoubleSetBusy(0).
// cudaDoubleLoadKernel() ends that too. Like a first launch, it then waits for every stream, and blocks other calls.
// cudaDoubleShareQueues(1) makes copies wait for all earlier work of the program, as in a shared hardware queue.
//
// CUDA_DOUBLE_FAULTS makes the streams of the second GPU misbehave, for the tests of `weir selftest`. It lists any of:
//   lose   copies of 128 bytes or 4 KiB to the GPU lose their last byte
//   echo   when a cuMemcpy of 1 MiB has overwritten the last copy to the GPU, a byte of that lands again
//   leak   each stream keeps a file descriptor
//   hang   a copy to the GPU never ends

// One translation unit, in this order, because the tests build it three times.
#include "cuda/state.h"
#include "cuda/contexts.h"
#include "cuda/memory.h"
#include "cuda/ranges.h"
#include "cuda/kernels.h"
#include "cuda/copies.h"
#include "cuda/sharing.h"
#include "cuda/program.h"
#include "cuda/streams.h"
#include "cuda/nics.h"
