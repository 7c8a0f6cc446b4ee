// The library's entry points.
#include <deque>
#include <exception>
#include <string>

#include "ort/call.h"
#include "simd/dispatch.h"

#define GEMKILN_EXPORT extern "C" __attribute__((visibility("default")))

namespace gemkiln::ort {
namespace {

template <typename Body>
Status* as_status(const Api& api, const Body& body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(kInvalidArgument, error.what());
  }
}

struct Kernel {
  const Api& api;
  const Kernels& kernels;
  Compute compute;
};

struct Registered : CustomOp {
  Registered(const Api& ort_api, Operator op)
      : CustomOp{}, api(ort_api), definition(std::move(op)) {
    version = kApiVersion;
    GetName = [](const CustomOp* self) { return of(self).name; };
    GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](const CustomOp* self) { return of(self).inputs.size(); };
    GetOutputTypeCount = [](const CustomOp* self) { return of(self).outputs.size(); };
    GetInputType = [](const CustomOp* self, size_t i) { return of(self).inputs[i]; };
    GetOutputType = [](const CustomOp* self, size_t i) { return of(self).outputs[i]; };
    // 0 means "required" and "default memory".
    GetInputCharacteristic = GetOutputCharacteristic =
        GetInputMemoryType = [](const CustomOp*, size_t) { return 0; };
    GetStartVersion = GetEndVersion = [](const CustomOp*) { return 1; };
    CreateKernelV2 = create;
    KernelComputeV2 = compute;
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

  static const Operator& of(const CustomOp* self) {
    return static_cast<const Registered*>(self)->definition;
  }

  static Status* create(const CustomOp* self, const void*, const KernelInfo* info, void** kernel) {
    const Api& ort_api = static_cast<const Registered*>(self)->api;
    return as_status(ort_api, [&] {
      *kernel = new Kernel{ort_api, chosen_kernels(), of(self).create({ort_api, info})};
    });
  }

  static Status* compute(void* data, KernelContext* context) {
    const Kernel& kernel = *static_cast<Kernel*>(data);
    return as_status(kernel.api,
                     [&] { kernel.compute(Call(kernel.api, context, kernel.kernels)); });
  }

  const Api& api;
  Operator definition;
};

// Sessions keep pointers into the domain, so it lives as long as the process.
Domain* create_domain(const Api& api) {
  Domain* domain;
  check(api, api.CreateCustomOpDomain("ai.gemkiln", &domain));
  auto* registered = new std::deque<Registered>;
  for (const auto& family : {attention_operators(), matrix_operators(), head_operators()}) {
    for (const Operator& op : family) {
      check(api, api.CustomOpDomain_Add(domain, &registered->emplace_back(api, op)));
    }
  }
  return domain;
}

}  // namespace

GEMKILN_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  static const Api api(base->GetApi(kApiVersion));
  return as_status(api, [&] {
    static Domain* const domain = create_domain(api);
    check(api, api.AddCustomOpDomain(options, domain));
  });
}

// The name of the index-th fastest instruction set that this processor runs; null past the last.
GEMKILN_EXPORT const char* gemkiln_instruction_set(size_t index) {
  const std::vector<Kernels>& sets = supported_kernels();
  return index < sets.size() ? sets[index].name : nullptr;
}

}  // namespace gemkiln::ort
