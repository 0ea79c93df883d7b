// Compiles if this nvcc, with the host's compiler and C library, can build the CUDA kernels.
#include <cuda_runtime.h>

#if CUDART_VERSION < 12060
#error "packattn's CUDA kernels need CUDA 12.6 or later"
#endif

#include <cuda/ptx>
#include <string>
