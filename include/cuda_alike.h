// The GPU runtime's headers, if the program asks for them, and the prefix of a GPU's location.
#ifndef WEIR_MC_CUDA_ALIKE_H
#define WEIR_MC_CUDA_ALIKE_H

#include <string>

#ifdef USE_CUDA
#include <cuda.h>
#include <cuda_runtime.h>
#endif

const std::string GPU_PREFIX = "cuda:";

#endif
