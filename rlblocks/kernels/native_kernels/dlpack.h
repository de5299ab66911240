// The layout of the few DLPack 1.x structures through which tensors cross to and from torch.
#pragma once
#include <cstdint>

namespace dlpack {

constexpr int32_t CPU = 1;
enum Code : uint8_t { INT = 0, UINT = 1, FLOAT = 2, COMPLEX = 5, BOOL = 6 };

struct DType {
  uint8_t code, bits;
  uint16_t lanes;
  bool operator==(DType other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
  bool operator!=(DType other) const { return !(*this == other); }
};

struct Tensor {
  void* data;
  int32_t device_type, device_number;
  int32_t ndim;
  DType dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct ManagedTensor {
  uint32_t major, minor;
  void* context;
  void (*release)(ManagedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// What the capsule `torch.Tensor.__dlpack_c_exchange_api__` points to. The calls return 0, or set
// a Python exception.
struct Exchange {
  uint32_t major, minor;
  void *older_version, *allocate, *export_managed;
  int (*import_managed)(ManagedTensor* tensor, void** python_object);
  int (*look_at)(void* python_object, Tensor* tensor);
};

}  // namespace dlpack
