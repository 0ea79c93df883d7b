// The part of DLPack's binary interface that the module reads: version 1, with the C exchange API that came in 1.2.
#pragma once

#include <cstdint>

namespace packattn::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1, kCuda = 2;

struct Type {
  enum : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6 } code;
  uint8_t bits;
  uint16_t lanes = 1;
  bool operator==(const Type&) const = default;
};

struct Tensor {
  char* data;
  int32_t device_type, device_index;
  int32_t dimensions;
  Type type;
  const int64_t *shape, *strides;  // the tensor's own arrays; strides count elements
  uint64_t byte_offset;
};

// What `Tensor.__dlpack_c_exchange_api__` holds. Its functions return 0, or else have set a Python exception.
struct Exchange {
  uint32_t major_version, minor_version;
  const Exchange* older;
  void* unused[3];
  int (*describe)(void* object, Tensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

static_assert(sizeof(Tensor) == 48 && sizeof(Exchange) == 56);

}  // namespace packattn::dlpack
