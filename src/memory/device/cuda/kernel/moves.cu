// Makes a list of copies in one launch. `make ptx` compiles this to moves.ptx, which the library embeds.
//
// The tests also compile it for the CPU, with their own versions of what the first section defines.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum : u32 {
  // Of a block, which then fills a multiprocessor, so that a few blocks leave all the others to the model.
  kThreads = 1024,
  // The loads that a thread has in flight. Four blocks then have 256 KiB, which hides the round trip of PCIe.
  kDepth = 4,
  // A move is its destination, its source and its length.
  kFields = 3,
};

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ __launch_bounds__(kThreads, 1)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Each byte passes once, so it should be the first to leave the cache.
template <class Word>
DEVICE Word load(u64 address) {
  return __ldcs(reinterpret_cast<const Word *>(address));
}
template <class Word>
DEVICE void store(u64 address, Word word) {
  __stcs(reinterpret_cast<Word *>(address), word);
}
// Tells the host that the launch has begun, and gives whether the host has revoked it. launcher.rs is the other half.
DEVICE bool is_too_late(u64 words) {
  volatile u32 *word = reinterpret_cast<volatile u32 *>(words);
  word[0] = 1;
  __threadfence_system();
  return word[1];
}
// Ends when every thread of the block has done the step.
template <class Step>
DEVICE void in_each_thread(Step step) {
  step(threadIdx.x);
  __syncthreads();
}
#endif

// One of `lanes` threads does its part of a move whose ends are equally far from a Word's boundary.
template <class Word>
DEVICE void copy_as(u64 to, u64 from, u32 bytes, u32 lane, u32 lanes) {
  constexpr u32 size = sizeof(Word);
  const u32 to_boundary = static_cast<u32>(-to % size), head = to_boundary < bytes ? to_boundary : bytes;
  const u32 body = (bytes - head) / size * size, stride = lanes * size;
  ROLLED for (u32 first = lane * size; first < body; first += kDepth * stride) {
    Word words[kDepth] = {};
    UNROLLED for (u32 i = 0; i < kDepth; i++) {
      if (first + i * stride < body) words[i] = load<Word>(from + head + (first + i * stride));
    }
    UNROLLED for (u32 i = 0; i < kDepth; i++) {
      if (first + i * stride < body) store(to + head + (first + i * stride), words[i]);
    }
  }
  ROLLED for (u32 edge = lane; edge < bytes - body; edge += lanes) {
    const u32 offset = edge < head ? edge : edge + body;
    store(to + offset, load<u8>(from + offset));
  }
}

DEVICE void copy(u64 to, u64 from, u32 bytes, u32 lane, u32 lanes) {
  const u64 skew = to ^ from;
  if (skew % 16 == 0) {
    copy_as<uint4>(to, from, bytes, lane, lanes);
  } else if (skew % 4 == 0) {
    copy_as<u32>(to, from, bytes, lane, lanes);
  } else if (skew % 2 == 0) {
    copy_as<u16>(to, from, bytes, lane, lanes);
  } else {
    copy_as<u8>(to, from, bytes, lane, lanes);
  }
}

// `list` has `count` moves, of which none depends on another. 2^`lanes_log2` threads share each one.
KERNEL void weir_moves(u64 list, u32 count, u32 lanes_log2, u64 words) {
  SHARED u64 fields[kThreads * kFields];
  SHARED bool is_revoked;
  const u32 share = (count + gridDim.x - 1) / gridDim.x, start = blockIdx.x * share;
  const u32 end = start + share < count ? start + share : count, lanes = 1u << lanes_log2;
  ROLLED for (u32 first = start; first < end; first += kThreads) {
    const u32 moves = end - first < kThreads ? end - first : u32{kThreads};
    // The list is in host memory, so the block fetches many moves in one round trip.
    in_each_thread([&](u32 thread) {
      u64 fetched[kFields] = {};
      UNROLLED for (u32 i = 0; i < kFields; i++) {
        const u32 field = thread + i * kThreads;
        if (field < moves * kFields) fetched[i] = load<u64>(list + (first * kFields + field) * sizeof(u64));
      }
      if (thread == kThreads - 1 && first == start) is_revoked = is_too_late(words);
      UNROLLED for (u32 i = 0; i < kFields; i++) fields[thread + i * kThreads] = fetched[i];
    });
    if (is_revoked) return;
    in_each_thread([&](u32 thread) {
      ROLLED for (u32 at = thread >> lanes_log2; at < moves; at += kThreads >> lanes_log2) {
        const u64 *move = &fields[at * kFields];
        copy(move[0], move[1], static_cast<u32>(move[2]), thread & (lanes - 1), lanes);
      }
    });
  }
}
