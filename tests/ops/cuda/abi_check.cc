// Compiles only if our declarations of the driver agree with NVIDIA's header.
#include <cuda.h>

#include "check.h"

// Our stand-ins are other types, so functions are compared by the size of each parameter.
template <typename Result, typename... Parameters>
constexpr size_t sizes(Result (*)(Parameters...)) {
  size_t digits = sizeof(Result);
  ((digits = 16 * digits + sizeof(Parameters)), ...);
  return digits;
}

constexpr bool same(std::string_view a, std::string_view b) { return a == b; }

// The header renames a function by a macro when it gets a new version.
#define EXPANDED(name) #name
#define CHECK_FUNCTION(name, ...)             \
  static_assert(same(#name, EXPANDED(name))); \
  static_assert(sizes(decltype(&name){}) == sizes(static_cast<int (*)(__VA_ARGS__)>(nullptr)));
GEMKILN_DRIVER_FUNCTIONS(CHECK_FUNCTION)
GEMKILN_CHECK_FUNCTIONS(CHECK_FUNCTION)

static_assert(CUDA_SUCCESS == 0);
static_assert(gemkiln::cuda::kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(gemkiln::cuda::kMaxDynamicSharedBytes ==
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
