// Small kernels, each right when bug == 0 and wrong in one way otherwise.
#include <cuda_runtime.h>

#include <cstdint>

__device__ uint32_t shared_address(const void* p) { return __cvta_generic_to_shared(p); }

__global__ void reverse(const float* in, float* out, int bug) {
  __shared__ float tile[128];
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(tile + threadIdx.x)),
               "l"(in + threadIdx.x));
  if (bug != 1) asm volatile("cp.async.wait_all;" ::: "memory");
  if (bug != 2) __syncthreads();
  out[threadIdx.x + (bug == 3)] = tile[127 - threadIdx.x];
}

__global__ void reverse_in_bulk(const float* in, float* out, int bug) {
  __shared__ alignas(128) float tile[128], reversed[128];
  __shared__ uint64_t barrier;
  uint32_t full = shared_address(&barrier);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full));
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full), "r"(bug == 4 ? 1024 : 512));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 512, [%2];" ::"r"(
                     shared_address(tile)),
                 "l"(in), "r"(full)
                 : "memory");
  }
  __syncthreads();
  asm volatile(
      "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra WAIT; }" ::"r"(full),
      "r"(int(bug == 5))
      : "memory");
  reversed[threadIdx.x] = tile[127 - threadIdx.x];
  if (bug != 6) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  if (threadIdx.x == 0) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512;" ::"l"(out),
                 "r"(shared_address(reversed))
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;");
    if (bug != 7) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    *static_cast<volatile float*>(reversed) = 0;
  }
}

// Each block of a cluster loads two halves into its own static shared memory, each on its own mbarrier.
__global__ void __cluster_dims__(2, 1, 1) reverse_in_halves(const float* in, float* out, int bug) {
  __shared__ alignas(128) float tile[128];
  __shared__ uint64_t barriers[2];
  for (int half = 0; half < 2 && threadIdx.x == 0; ++half) {
    uint32_t full = shared_address(barriers + half);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full));
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 256;" ::"r"(full));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];" ::"r"(
                     shared_address(tile + 64 * half)),
                 "l"(in + 64 * half), "r"(full)
                 : "memory");
  }
  __syncthreads();
  for (int half = bug == 9; half < 2; ++half)
    asm volatile("{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra WAIT; }" ::"r"(
                     shared_address(barriers + half))
                 : "memory");
  if (threadIdx.x % 2 == blockIdx.x) out[threadIdx.x] = tile[127 - threadIdx.x];
}

__global__ void __cluster_dims__(2, 1, 1) reverse_from_neighbour(const float* in, float* out, int bug) {
  __shared__ float tile[128];
  tile[threadIdx.x] = in[threadIdx.x];
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  out[threadIdx.x] = *static_cast<float*>(__cluster_map_shared_rank(tile + 127 - threadIdx.x, blockIdx.x ^ 1));
  if (bug != 10) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The product is zero; what matters is the register budget and who waits for B.
__global__ void __launch_bounds__(384, 1) reverse_with_wgmma(const float* in, float* out, int bug) {
  __shared__ alignas(128) uint32_t b[64];
  if (threadIdx.x >= 256) {
    if (bug == 11)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    else
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
  if (threadIdx.x >= 128) return;
  if (threadIdx.x % 2) b[threadIdx.x / 2] = 0;
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  if (bug != 12) asm volatile("bar.sync 1, 128;" ::: "memory");
  float d[4] = {in[127 - threadIdx.x]};
  asm volatile(
      "wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, {%4, %4, %4, "
      "%4}, %5, 1, 1, 1, 0;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(0), "l"(uint64_t(shared_address(b) >> 4 | 8 << 16))
      : "memory");
  out[threadIdx.x] = d[0];
}

// Valid but unusual: device variables, a predicated cp.async, a long volatile loop, a __syncwarp in each branch.
__constant__ int last;
__device__ float staged[128];
__global__ void stage(const float* in) { staged[threadIdx.x] = in[last - threadIdx.x]; }
__global__ void unstage(const float* in, float* out, int) {
  __shared__ float tile[2][128];
  for (int skip = 0; skip < 2; ++skip)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"(
                     shared_address(tile[skip] + threadIdx.x)),
                 "l"(staged + threadIdx.x), "r"(skip));
  asm volatile("cp.async.wait_all;" ::: "memory");
  float zero = 0;
  for (int n = 0; n < 2000; ++n) zero += *static_cast<const volatile float*>(in);
  if (threadIdx.x % 2)
    asm volatile("bar.warp.sync -1; // odd" ::: "memory");
  else
    asm volatile("bar.warp.sync -1; // even" ::: "memory");
  out[threadIdx.x] = tile[0][threadIdx.x] + tile[1][threadIdx.x ^ 1] + zero;
}

extern "C" const char* run(int kernel, const float* in, float* out, int bug) {
  void (*kernels[])(const float*, float*, int) = {
      reverse, reverse_in_bulk, reverse_in_halves, reverse_from_neighbour, reverse_with_wgmma, unstage};
  if (kernel == 5) {
    int value = 127;
    cudaMemcpyToSymbol(last, &value, sizeof value);
    stage<<<1, 128>>>(in);
  }
  kernels[kernel]<<<kernel == 2 || kernel == 3 ? 2 : 1, kernel == 4 ? 384 : 128, bug == 8 ? 64 << 10 : 0>>>(in, out,
                                                                                                            bug);
  cudaError_t error = cudaGetLastError();
  return error ? cudaGetErrorString(error) : "";
}

extern "C" int allow_more_shared_memory() {
  return cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, 64 << 10);
}
