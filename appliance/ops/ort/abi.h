// The part of ONNX Runtime's C ABI that this library uses.
//
// No wheel ships the official header, and the ABI is an append-only table of functions, so we
// declare only their places. tests/ops/abi_check.cc holds each against the official header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gemkiln::ort {

inline constexpr uint32_t kApiVersion = 24;
inline constexpr int kInvalidArgument = 2;

enum class Type : int {
  kAny = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kUint64 = 13,
  kBf16 = 16
};

struct Status;
struct Value;
struct ShapeInfo;
struct KernelInfo;
struct KernelContext;
struct Domain;
struct SessionOptions;
struct MemoryInfo;
struct Allocator;
struct CustomOp;

// X(place in the table, name, result, parameters...)
#define GEMKILN_ORT_FUNCTIONS(X)                                                                   \
  X(0, CreateStatus, Status*, int, const char*)                                                    \
  X(2, GetErrorMessage, const char*, const Status*)                                                \
  X(26, CreateCustomOpDomain, Status*, const char*, Domain**)                                      \
  X(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*)                                     \
  X(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*)                                      \
  X(51, GetTensorMutableData, Status*, Value*, void**)                                             \
  X(60, GetTensorElementType, Status*, const ShapeInfo*, Type*)                                    \
  X(61, GetDimensionsCount, Status*, const ShapeInfo*, size_t*)                                    \
  X(62, GetDimensions, Status*, const ShapeInfo*, int64_t*, size_t)                                \
  X(65, GetTensorTypeAndShape, Status*, const Value*, ShapeInfo**)                                 \
  X(76, AllocatorFree, Status*, Allocator*, void*)                                                 \
  X(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*)             \
  X(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*)           \
  X(88, KernelContext_GetInputCount, Status*, const KernelContext*, size_t*)                       \
  X(90, KernelContext_GetInput, Status*, const KernelContext*, size_t, const Value**)              \
  X(91, KernelContext_GetOutput, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**) \
  X(93, ReleaseStatus, void, Status*)                                                              \
  X(99, ReleaseTensorTypeAndShapeInfo, void, ShapeInfo*)                                           \
  X(132, ReleaseAllocator, void, Allocator*)                                                       \
  X(193, KernelContext_GetGPUComputeStream, Status*, const KernelContext*, void**)                 \
  X(194, GetTensorMemoryInfo, Status*, const Value*, const MemoryInfo**)                           \
  X(237, HasSessionConfigEntry, Status*, const SessionOptions*, const char*, int*)                 \
  X(238, GetSessionConfigEntry, Status*, const SessionOptions*, const char*, char*, size_t*)       \
  X(253, KernelContext_GetAllocator, Status*, const KernelContext*, const MemoryInfo*,             \
    Allocator**)                                                                                   \
  X(274, KernelContext_ParallelFor, Status*, const KernelContext*, void (*)(void*, size_t),        \
    size_t, size_t, void*)                                                                         \
  X(277, KernelContext_GetScratchBuffer, Status*, const KernelContext*, const MemoryInfo*, size_t, \
    void**)

using Entry = void (*)();

struct Api {
  explicit Api(const Entry* entries) : table(entries) {}

  const Entry* table;
#define GEMKILN_DECLARE(place, name, result, ...) \
  result (*name)(__VA_ARGS__) = reinterpret_cast<result (*)(__VA_ARGS__)>(table[place]);
  GEMKILN_ORT_FUNCTIONS(GEMKILN_DECLARE)
#undef GEMKILN_DECLARE
};

struct ApiBase {
  const Entry* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
  Entry CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Entry KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  Entry variadic[4];
  Status* (*CreateKernelV2)(const CustomOp*, const void* api, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  Entry InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  Entry in_place[4];
};

}  // namespace gemkiln::ort
