// The part of the CUDA runtime and driver APIs that PyTorch, Triton and nvcc's launch stubs call.
// Streams, events and graphs are in streams.cpp.
#include <dlfcn.h>

#include <mutex>
#include <unordered_map>
#include <utility>

#include "driver.h"

namespace {

struct Function {
  std::string ptx;
  const char* name;
  const void* image;
  int home = -1;  // a module belongs to one context, but the runtime loads its kernels in each
  std::map<int, std::unique_ptr<Kernel>> kernels;
};
struct Record {
  std::string name;
  Launch launch;
  Counters counters;
};
struct State {
  std::recursive_mutex mutex;
  std::unordered_map<const void*, Function> functions;
  std::unordered_map<const void*, Function> variables;  // only name and image are used
  std::map<u64, size_t> pinned;
  u64 bytes_in_use[2] = {};  // now, and at the peak
  std::string last_fault;
  std::vector<Record> records;
  bool skips_kernels = false;
  char contexts[Device::kMost];  // their addresses are the primary contexts
  const char* (*find_ptx)(const char* library, const void* image, const char* kernel) = nullptr;
};
State& state() {
  static State* s = new State;
  return *s;
}
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string next_module_ptx;
// A new thread has no context. Allocating does not give it one, since torch's cache may spare it that call.
thread_local CUcontext current_context = nullptr;
CUcontext primary_context(int id) { return CUcontext(state().contexts + id); }
bool is_device(int id) { return id >= 0 && id < device().count; }
thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pushed;
#define LOCKED std::lock_guard lock(state().mutex)

// PTX is looked up before the lock is taken: the look-up runs Python.
Kernel& kernel_of(const void* handle) {
  auto found = state().functions.find(handle);
  if (found == state().functions.end()) fault("launch of an unknown kernel");
  Function& f = found->second;
  const int id = f.home < 0 ? current_device() : f.home;
  if (auto parsed = f.kernels.find(id); parsed != f.kernels.end()) return *parsed->second;
  if (f.ptx.empty()) {
    Dl_info library{};
    dladdr(f.image, &library);
    const char* text = state().find_ptx ? state().find_ptx(library.dli_fname, f.image, f.name) : nullptr;
    if (!text) fault("no PTX for sm_%d for %s in %s: build it under gpusim", device().arch, f.name, library.dli_fname);
    f.ptx = text;
  }
  LOCKED;
  auto kernel = parse_kernel(f.ptx, f.name);
  std::string().swap(f.ptx);
  return *f.kernels.try_emplace(id, std::move(kernel)).first->second;
}

// A variable is placed when any kernel of its module is parsed.
u8* variable_of(const void* symbol, size_t offset, size_t bytes) {
  auto found = state().variables.find(symbol);
  if (found == state().variables.end()) fault("unknown device variable");
  for (auto& [handle, f] : state().functions) {
    if (f.image != found->second.image) continue;
    auto& placed = *kernel_of(handle).variables;
    LOCKED;
    if (placed.count(found->second.name)) return device().global(placed[found->second.name] + offset, bytes);
  }
  fault("device variable %s not simulated", found->second.name);
}

size_t charged(size_t bytes) { return (bytes + 511) / 512 * 512; }  // as torch's allocator counts
bool holds(const std::map<u64, size_t>& ranges, const void* pointer) {
  auto after = ranges.upper_bound(u64(pointer));
  return after != ranges.begin() && u64(pointer) - std::prev(after)->first < std::prev(after)->second;
}

CUresult as_driver(cudaError_t error) {
  last_error = cudaSuccess;
  return CUresult(error);
}

void run_and_record(Kernel& kernel, const Launch& shape, void** arguments, int id) {
  LOCKED;
  counters = {};
  device().run_on(id);
  try {
    run(kernel, shape, arguments);
  } catch (const Fault& error) {
    device().run_on(-1);
    throw Fault(error.what() + ("\n  in " + kernel.name.substr(0, 200)));
  }
  device().run_on(-1);
  state().records.push_back({kernel.name, shape, counters});
  if (device().print_stats)
    fprintf(stderr,
            "gpusim: %.60s instructions=%lu tensor_flops=%lu read=%lu written=%lu bank_conflicts=%lu local=%lu\n",
            kernel.name.c_str(), counters.instructions, counters.tensor_flops, counters.bytes_read,
            counters.bytes_written, counters.bank_conflicts, counters.local_accesses);
}

cudaError_t launch(const void* handle, Launch shape, void** arguments, cudaStream_t stream) {
  if (state().skips_kernels) return cudaSuccess;
  return guarded(cudaErrorLaunchFailure, [&] {
    Kernel& kernel = kernel_of(handle);
    const std::string what = "a launch of " + kernel.name.substr(0, 200);
    const int id = current_device(), home = state().functions[handle].home;
    if (!current_context) fault("%s in a thread that has no context", what.c_str());
    if (home >= 0 && home != id) fault("%s on device %d, but it was loaded on device %d", what.c_str(), id, home);
    if (shape.cluster[0] * shape.cluster[1] * shape.cluster[2] == 1)
      memcpy(shape.cluster, kernel.cluster, sizeof shape.cluster);
    std::vector<std::string> values;
    for (size_t p = 0; p < kernel.params.size(); ++p)
      values.emplace_back(static_cast<const char*>(arguments[p]), kernel.params[p].size);
    submit(stream, what.c_str(), [&kernel, shape, id, values = std::move(values)]() mutable {
      std::vector<void*> pointers;
      for (std::string& value : values) pointers.push_back(value.data());
      run_and_record(kernel, shape, pointers.data(), id);
    });
  });
}

// Unlike the driver, the runtime gives the thread a context.
cudaError_t launch_by_runtime(const void* handle, const Launch& shape, void** arguments, cudaStream_t stream) {
  if (!current_context) current_context = primary_context(0);
  return launch(handle, shape, arguments, stream);
}

void copy(void* to, const void* from, size_t bytes) {
  LOCKED;
  for (const void* end : {(const void*)to, from})
    if (holds(device().allocations, end)) device().global(u64(end), bytes);
  memmove(to, from, bytes);
}

bool is_pageable(const void* pointer) {
  LOCKED;
  return !holds(device().allocations, pointer);
}

cudaError_t set_attribute(const void* handle, int attribute, int value) {
  if (attribute >= CU_FUNC_ATTRIBUTE_MAX) return cudaErrorInvalidValue;  // newer than this driver
  return guarded(cudaErrorInvalidValue, [&] {
    if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) kernel_of(handle).max_cluster = value ? 16 : 8;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return;
    Kernel& kernel = kernel_of(handle);
    if (value + kernel.static_shared > size_t(device().shared_limit))
      fault("%d bytes of shared memory asked, sm_%d has %d", value, device().arch, device().shared_limit);
    kernel.max_dynamic_shared = value;
  });
}

int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return device().arch / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return device().arch % 10;
    case cudaDevAttrMultiProcessorCount:
      return device().sms;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return device().shared_limit;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return device().shared_limit + 1024;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrL2CacheSize:
      return 50 << 20;
    case cudaDevAttrClockRate:
      return 1980000;
    case cudaDevAttrMemoryClockRate:
      return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrMaxGridDimX:
      return 0x7FFFFFFF;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrClusterLaunch:
      return device().arch >= 90;
    default:
      return 0;
  }
}

void* own_symbol(const char* name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return dlsym(self, name);
}
const char* error_text(int error) { return error ? state().last_fault.c_str() : "no error"; }

}  // namespace

cudaError_t report(cudaError_t error, const char* reason) {
  fprintf(stderr, "gpusim: %s\n", (state().last_fault = reason).c_str());
  return last_error = error;
}

// Any handle but a primary context's stands for a context of the caller's own on device 0, such as a green one.
int current_device() {
  const u64 id = u64(current_context) - u64(state().contexts);
  return id < Device::kMost ? id : 0;
}

#pragma GCC visibility push(default)
extern "C" {

// For site/

void gpusim_set_ptx_finder(const char* (*find)(const char*, const void*, const char*)) { state().find_ptx = find; }
void gpusim_set_next_module(const char* ptx) { next_module_ptx = ptx; }
void gpusim_skip_kernels(bool skip) { state().skips_kernels = skip; }
u64* gpusim_bytes_in_use() { return state().bytes_in_use; }
bool gpusim_is_allocated(const void* pointer) { return !is_pageable(pointer); }
size_t gpusim_launch_count() { return state().records.size(); }
const char* gpusim_launch(size_t index, Counters* out) {
  *out = state().records[index].counters;
  return state().records[index].name.c_str();
}

// The runtime: kernels

void** __cudaRegisterFatBinary(void* image) { return static_cast<void**>(image); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterVar(void** image, char* symbol, char*, const char* name, int, size_t, int, int) {
  state().variables[symbol] = {"", name, image};
}
void __cudaRegisterFunction(void** image, const char* stub, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*,
                            int*) {
  state().functions[stub] = {"", name, image};
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared;
  *stream = pushed.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}
cudaError_t cudaLaunchKernel(const void* f, dim3 g, dim3 b, void** args, size_t shared, cudaStream_t s) {
  return launch_by_runtime(f, {{g.x, g.y, g.z}, {b.x, b.y, b.z}, {1, 1, 1}, shared}, args, s);
}
cudaError_t __cudaLaunchKernel(const void* f, dim3 g, dim3 b, void** args, size_t shared, cudaStream_t s) {
  return cudaLaunchKernel(f, g, b, args, shared, s);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void** args) {
  Launch shape{{c->gridDim.x, c->gridDim.y, c->gridDim.z},
               {c->blockDim.x, c->blockDim.y, c->blockDim.z},
               {1, 1, 1},
               c->dynamicSmemBytes};
  for (unsigned a = 0; a < c->numAttrs; ++a)
    if (c->attrs[a].id == cudaLaunchAttributeClusterDimension)
      memcpy(shape.cluster, &c->attrs[a].val.clusterDim, sizeof shape.cluster);
  return launch_by_runtime(f, shape, args, c->stream);
}
cudaError_t cudaFuncSetAttribute(const void* f, cudaFuncAttribute attribute, int value) {
  return set_attribute(f, attribute, value);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->ptxVersion = out->binaryVersion = device().arch;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* n, const void*, int, size_t) {
  *n = 1;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n, const void*, int, size_t, unsigned) {
  *n = 1;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveClusters(int* n, const void*, const cudaLaunchConfig_t*) {
  *n = 1;
  return cudaSuccess;
}

// The runtime: errors and the device

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t error) { return error_text(error); }
cudaError_t cudaGetDeviceCount(int* n) {
  *n = device().count;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* id) {
  *id = current_device();
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int id) {
  if (!is_device(id)) return report(cudaErrorInvalidDevice, "there is no such device: see GPUSIM_DEVICES");
  current_context = primary_context(id);
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  snprintf(p->name, sizeof p->name, "gpusim sm_%d (simulated: times mean nothing)", device().arch);
  p->major = device().arch / 10;
  p->minor = device().arch % 10;
  p->multiProcessorCount = device().sms;
  p->totalGlobalMem = 80ull << 30;
  p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerBlockOptin = device().shared_limit;
  p->sharedMemPerMultiprocessor = device().shared_limit + 1024;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxGridSize[0] = 0x7FFFFFFF;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->l2CacheSize = 50 << 20;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *out = own_symbol(name);
  if (status) *status = *out ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPoint(const char* name, void** out, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, out, 0, flags, status);
}

// The runtime: memory

cudaError_t cudaMalloc(void** out, size_t bytes) {
  if (auto error = guarded(cudaErrorStreamCaptureUnsupported, [] { refuse_in_capture("cudaMalloc"); })) return error;
  LOCKED;
  if (!(*out = bytes ? device().allocate(bytes) : nullptr) && bytes) return cudaErrorMemoryAllocation;
  if (*out) device().homes[u64(*out)] = current_device();
  u64* used = state().bytes_in_use;
  used[0] += charged(bytes);
  used[1] = std::max(used[0], used[1]);
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  const cudaError_t status = guarded(cudaErrorLaunchFailure, finish_streams);
  LOCKED;
  if (auto found = device().allocations.find(u64(pointer)); found != device().allocations.end())
    state().bytes_in_use[0] -= charged(found->second);
  device().release(pointer);
  return status;
}
cudaError_t cudaMallocAsync(void** out, size_t bytes, cudaStream_t) { return cudaMalloc(out, bytes); }
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) {
  LOCKED;
  if (!(*out = device().allocate(bytes))) return cudaErrorMemoryAllocation;
  state().pinned[u64(*out)] = bytes;
  return cudaSuccess;
}
cudaError_t cudaMallocHost(void** out, size_t bytes) { return cudaHostAlloc(out, bytes, 0); }
cudaError_t cudaFreeHost(void* pointer) {
  LOCKED;
  state().pinned.erase(u64(pointer));
  device().release(pointer);
  return cudaSuccess;
}
cudaError_t cudaHostGetDevicePointer(void** out, void* host, unsigned) {
  *out = host;
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = 80ull << 30;
  return cudaSuccess;
}
// Pageable memory is read or written before the call returns.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return guarded(cudaErrorInvalidValue, [&] {
    if (is_pageable(to) || is_pageable(from)) synchronize(stream, "a copy to or from pageable memory");
    submit(stream, "a copy", [=] { copy(to, from, bytes); });
  });
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return status ? status : cudaStreamSynchronize(nullptr);
}
cudaError_t cudaGetSymbolAddress(void** out, const void* symbol) {
  return guarded(cudaErrorInvalidSymbol, [&] { *out = variable_of(symbol, 0, 0); });
}
cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset, cudaMemcpyKind) {
  return guarded(cudaErrorInvalidValue, [&] { memmove(variable_of(symbol, offset, bytes), from, bytes); });
}
cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset, cudaMemcpyKind) {
  return guarded(cudaErrorInvalidValue, [&] { memmove(to, variable_of(symbol, offset, bytes), bytes); });
}
cudaError_t cudaMemcpyToSymbolAsync(const void* symbol, const void* from, size_t bytes, size_t offset,
                                    cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpyToSymbol(symbol, from, bytes, offset, kind);
}
cudaError_t cudaMemcpyFromSymbolAsync(void* to, const void* symbol, size_t bytes, size_t offset, cudaMemcpyKind kind,
                                      cudaStream_t) {
  return cudaMemcpyFromSymbol(to, symbol, bytes, offset, kind);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return guarded(cudaErrorInvalidValue, [&] {
    submit(stream, "a memset", [=] {
      LOCKED;
      if (bytes) memset(device().global(u64(to), bytes), value, bytes);
    });
  });
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  LOCKED;
  *out = {};
  out->type = holds(state().pinned, pointer)         ? cudaMemoryTypeHost
              : holds(device().allocations, pointer) ? cudaMemoryTypeDevice
                                                     : cudaMemoryTypeUnregistered;
  if (auto after = device().homes.upper_bound(u64(pointer));
      out->type == cudaMemoryTypeDevice && after != device().homes.begin())
    out->device = std::prev(after)->second;
  return cudaSuccess;
}

// The driver

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}
// Triton copies this text into a buffer of 1 KiB. The whole report is on stderr.
CUresult cuGetErrorString(CUresult error, const char** text) {
  static thread_local char cut[900];
  snprintf(cut, sizeof cut, "%s", error_text(error));
  *text = cut;
  return CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }
CUresult cuDeviceGet(CUdevice* out, int id) {
  *out = id;
  return is_device(id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetCount(int* n) {
  *n = device().count;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = device_attribute(attribute);
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice id) {
  if (!is_device(id)) return CUDA_ERROR_INVALID_DEVICE;
  *context = primary_context(id);
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context;
  return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  current_context = context;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* out) {
  *out = current_device();
  return current_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  *value = size_t(1) << 30;
  return CUDA_SUCCESS;
}
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
// Loading may wait for the device, so a driver may refuse it in a capture of any mode.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  std::string ptx = std::exchange(next_module_ptx, "");
  return as_driver(guarded(cudaErrorStreamCaptureUnsupported, [&] {
    const size_t entry = std::min(ptx.find(".entry"), ptx.size());
    const std::string name = ptx.substr(entry, ptx.find('(', entry) - entry);
    if (!current_context) fault("a module is loaded in a thread that has no context (%s)", name.c_str());
    if (device_is_capturing()) fault("a module is first loaded in a capture (%s)", name.c_str());
    *module = CUmodule(new Function{std::move(ptx), nullptr, nullptr, current_device()});
  }));
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  LOCKED;
  const Function& loaded = *reinterpret_cast<Function*>(module);
  char* const own_name = strdup(name);
  state().functions[*out = CUfunction(own_name)] = {loaded.ptx, own_name, nullptr, loaded.home};
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
  return as_driver(set_attribute(f, attribute, value));
}
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuOccupancyMaxActiveClusters(int* n, CUfunction, const CUlaunchConfig*) {
  *n = 1;
  return CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr pointer) {
  LOCKED;
  try {
    device().global(pointer, 0);
  } catch (const Fault&) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *static_cast<CUdeviceptr*>(out) = pointer;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void** args, void**) {
  return as_driver(launch(f, {{gx, gy, gz}, {bx, by, bz}, {1, 1, 1}, shared}, args, stream));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** args, void**) {
  Launch shape{{c->gridDimX, c->gridDimY, c->gridDimZ},
               {c->blockDimX, c->blockDimY, c->blockDimZ},
               {1, 1, 1},
               c->sharedMemBytes};
  for (unsigned a = 0; a < c->numAttrs; ++a)
    if (c->attrs[a].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      memcpy(shape.cluster, &c->attrs[a].value.clusterDim, sizeof shape.cluster);
  return as_driver(launch(f, shape, args, c->hStream));
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle mode, CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return as_driver(guarded(cudaErrorInvalidValue, [&] {
    auto require = [](bool holds, const char* rule) {
      if (!holds) fault("cuTensorMapEncodeTiled: %s", rule);
    };
    require(current_context, "the thread must have a context");
    require(u64(out) % 64 == 0, "the map itself must be aligned to 64 bytes");
    require(rank >= 1 && rank <= 5, "the rank must be 1 to 5");
    require(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && mode <= CU_TENSOR_MAP_SWIZZLE_128B,
            "this interleave or swizzle is not simulated");
    require(u64(address) % 16 == 0, "the address must be a multiple of 16");
    TensorMap map{u64(address), 0, {}, {}, {}, {}, u8(rank), u8(type), u8(mode ? 16 << mode : 0), u8(fill)};
    for (u32 d = 0; d < rank; ++d) {
      require(dims[d] >= 1 && dims[d] <= 1ull << 32, "each dimension must be 1 to 2^32");
      require(box[d] >= 1 && box[d] <= 256, "each box dimension must be 1 to 256");
      require(!d || (strides[d - 1] % 16 == 0 && strides[d - 1] < 1ull << 40),
              "each stride must be a multiple of 16 below 2^40");
      map.dims[d] = std::min<u64>(dims[d], ~0u);
      map.box[d] = box[d];
      map.element_strides[d] = element_strides[d];
      if (d) map.strides[d - 1] = strides[d - 1];
    }
    u32 row_bytes = box[0] * type_bytes(tensor_map_type(type));
    require(row_bytes % 16 == 0 && (!mode || row_bytes <= map.swizzle_bytes),
            "a box row must be a multiple of 16 bytes and fit the swizzle span");
    memset(out, 0, sizeof *out);
    memcpy(out, &map, sizeof map);
  }));
}

}  // extern "C"
