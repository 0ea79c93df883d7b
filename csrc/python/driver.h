// The few functions of the CUDA driver that the bindings call. They are declared here and looked up on first use,
// because a build with no CUDA toolkit still launches Triton's kernels.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <unordered_map>

namespace packattn::driver {

template <class... Parameters>
struct Function {
  explicit Function(const char* name) {
    void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
    function = library ? reinterpret_cast<decltype(function)>(dlsym(library, name)) : nullptr;
    if (!function) throw std::runtime_error(std::string("packattn: found no CUDA driver that has ") + name);
  }

  void operator()(Parameters... parameters) const {
    if (const int status = function(parameters...)) {
      const char* text = nullptr;
      Function<int, const char**>("cuGetErrorString").function(status, &text);
      throw std::runtime_error("packattn: CUDA error " + std::to_string(status) + ": " + (text ? text : "unknown"));
    }
  }

  int (*function)(Parameters...);
};

// Kernels launch in the thread's current context, so this makes one on their device current for a while. A context that
// the caller has on that device, such as a green one, must stay: the stream belongs to it. This needs the GIL.
class OnDevice {
 public:
  explicit OnDevice(int index) {
    static const Function<void**> get_context("cuCtxGetCurrent");
    static const Function<int*> get_device("cuCtxGetDevice");
    int current = 0;
    get_context(&previous_);
    if (previous_) get_device(&current);
    // A thread with no context is on device 0, and keeps the context that it gets there.
    restores_ = current != index;
    if (restores_ || !previous_) set_context()(primary_context(index));
  }

  ~OnDevice() {
    if (restores_) set_context().function(previous_);
  }

 private:
  static const Function<void*>& set_context() {
    static const Function<void*> function("cuCtxSetCurrent");
    return function;
  }

  static void* primary_context(int index) {
    static std::unordered_map<int, void*> contexts;
    void*& context = contexts[index];
    if (!context) Function<void**, int>("cuDevicePrimaryCtxRetain")(&context, index);
    return context;
  }

  void* previous_ = nullptr;
  bool restores_;
};

struct alignas(128) TensorMap {
  uint64_t words[16];
};

constexpr int kMostDimensions = 5;

// What a kernel fixes of a tensor map. Dimensions count from the innermost, and enumerations are the driver's.
struct MapFormat {
  int data_type, swizzle;
  uint32_t rank, box[kMostDimensions];
};

// `strides` count bytes. What lies outside `sizes` loads as zeros.
inline void encode(TensorMap& map, const MapFormat& format, void* address, const uint64_t* sizes,
                   const uint64_t* strides) {
  static const Function<TensorMap*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                        const uint32_t*, int, int, int, int>
      encode_tiled("cuTensorMapEncodeTiled");
  static const int version = [] {
    int version;
    Function<int*>("cuDriverGetVersion")(&version);
    return version;
  }();
  constexpr uint32_t kSteps[kMostDimensions] = {1, 1, 1, 1, 1};
  constexpr int kNoInterleave = 0, kPromote128Bytes = 2, kFillWithZeros = 0;
  encode_tiled(&map, format.data_type, format.rank, address, sizes, strides + 1, format.box, kSteps, kNoInterleave,
               format.swizzle, kPromote128Bytes, kFillWithZeros);
  // Drivers up to 13.1 set a bit that is wrong for a tensor under 128 KiB. CUTLASS and Triton 3.9 clear it too.
  double bytes = 1;
  for (uint32_t dimension = 0; dimension < format.rank; ++dimension)
    bytes += double(sizes[dimension] - 1) * double(strides[dimension]);
  if (version <= 13010 && bytes < 128 << 10) map.words[1] &= ~(uint64_t(1) << 21);
}

inline void launch(void* function, const unsigned (&grid)[3], unsigned threads, unsigned shared_bytes, void* stream,
                   void** parameters) {
  using U = unsigned;
  static const Function<void*, U, U, U, U, U, U, U, void*, void**, void**> launch_kernel("cuLaunchKernel");
  launch_kernel(function, grid[0], grid[1], grid[2], threads, 1, 1, shared_bytes, stream, parameters, nullptr);
}

}  // namespace packattn::driver
