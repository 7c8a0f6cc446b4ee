// Compiles only if ort/abi.h agrees with ONNX Runtime's official header.
#include <onnxruntime_c_api.h>

#include "ort/abi.h"

namespace ours = gemkiln::ort;

// Our stand-ins are other types, so functions are compared by the size of each parameter.
template <typename Result, typename... Parameters>
constexpr size_t sizes(Result (*)(Parameters...)) {
  size_t digits = 1;
  ((digits = 16 * digits + sizeof(Parameters)), ...);
  return digits;
}

#define CHECK_FUNCTION(place, name, ...)                          \
  static_assert(offsetof(OrtApi, name) == place * sizeof(void*)); \
  static_assert(sizes(decltype(OrtApi::name){}) == sizes(decltype(ours::Api::name){}));
GEMKILN_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_FIELD(name) \
  static_assert(offsetof(OrtCustomOp, name) == offsetof(ours::CustomOp, name))
CHECK_FIELD(version);
CHECK_FIELD(GetName);
CHECK_FIELD(GetExecutionProviderType);
CHECK_FIELD(GetInputType);
CHECK_FIELD(GetInputTypeCount);
CHECK_FIELD(GetOutputType);
CHECK_FIELD(GetOutputTypeCount);
CHECK_FIELD(KernelDestroy);
CHECK_FIELD(GetInputCharacteristic);
CHECK_FIELD(GetOutputCharacteristic);
CHECK_FIELD(GetInputMemoryType);
CHECK_FIELD(CreateKernelV2);
CHECK_FIELD(KernelComputeV2);
CHECK_FIELD(InferOutputShapeFn);
CHECK_FIELD(GetStartVersion);
CHECK_FIELD(GetEndVersion);
static_assert(offsetof(OrtCustomOp, ReleaseAliasMap) + sizeof(void*) == sizeof(ours::CustomOp));
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ours::ApiBase, GetApi));

static_assert(ours::kApiVersion <= ORT_API_VERSION);
static_assert(ours::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(INPUT_OUTPUT_REQUIRED == 0 && OrtMemTypeDefault == 0);
static_assert(int(ours::Type::kAny) == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(int(ours::Type::kFloat) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(int(ours::Type::kUint8) == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
static_assert(int(ours::Type::kInt8) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
static_assert(int(ours::Type::kInt32) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
static_assert(int(ours::Type::kUint64) == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64);
static_assert(int(ours::Type::kBf16) == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
