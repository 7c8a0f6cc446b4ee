// The library's entry points.
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "cuda/fatbin.h"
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
  Shortcuts shortcuts;
  Compute compute;
};

struct Registered : CustomOp {
  Registered(const Api& ort_api, const char* provider_name, Operator op)
      : CustomOp{}, api(ort_api), provider(provider_name), definition(std::move(op)) {
    version = kApiVersion;
    GetName = [](const CustomOp* self) { return of(self).name; };
    GetExecutionProviderType = [](const CustomOp* self) {
      return static_cast<const Registered*>(self)->provider;
    };
    GetInputTypeCount = [](const CustomOp* self) { return of(self).inputs.size(); };
    GetOutputTypeCount = [](const CustomOp* self) { return of(self).outputs.size(); };
    GetInputType = [](const CustomOp* self, size_t i) { return of(self).inputs[i]; };
    GetOutputType = [](const CustomOp* self, size_t i) { return of(self).outputs[i]; };
    // 0 means "required" and "default memory", and 1 "optional".
    GetInputCharacteristic = [](const CustomOp* self, size_t i) -> int {
      return i + of(self).optional_inputs >= of(self).inputs.size();
    };
    GetOutputCharacteristic = GetInputMemoryType = [](const CustomOp*, size_t) { return 0; };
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
      *kernel = new Kernel{ort_api, chosen_kernels(), chosen_shortcuts(),
                           of(self).create({ort_api, info})};
    });
  }

  static Status* compute(void* data, KernelContext* context) {
    const Kernel& kernel = *static_cast<Kernel*>(data);
    return as_status(kernel.api, [&] {
      kernel.compute(Call(kernel.api, context, kernel.kernels, kernel.shortcuts));
    });
  }

  const Api& api;
  const char* provider;
  Operator definition;
};

// A session's choice of CUDA operators, by name and with commas between. Without one it gets the
// CPU's. It never gets both: a CUDA session would run a CPU kernel rather than a function's body.
using Choice = std::optional<std::string>;
constexpr const char* kChoiceEntry = "gemkiln.cuda_operators";

Choice read_choice(const Api& api, const SessionOptions* options) {
  int present;
  check(api, api.HasSessionConfigEntry(options, kChoiceEntry, &present));
  if (!present) return std::nullopt;
  size_t size = 0;
  check(api, api.GetSessionConfigEntry(options, kChoiceEntry, nullptr, &size));
  std::vector<char> text(size);
  check(api, api.GetSessionConfigEntry(options, kChoiceEntry, text.data(), &size));
  return text.data();
}

std::vector<Operator> chosen_operators(const Choice& choice) {
  std::vector<Operator> chosen;
  if (!choice) {
    for (const auto& family :
         {attention_operators(), matrix_operators(), head_operators(), hybrid_operators()}) {
      chosen.insert(chosen.end(), family.begin(), family.end());
    }
    return chosen;
  }
  const std::vector<Operator> built = cuda_operators();
  std::istringstream names(*choice);
  for (std::string name; std::getline(names, name, ',');) {
    const auto named = [&](const Operator& op) { return name == op.name; };
    if (std::ranges::none_of(built, named)) {
      throw std::invalid_argument("there is no CUDA kernel for \"" + name +
                                  "\" (the kernels were " + cuda::build_description() + ")");
    }
    // Attention has a kernel for each type of cache.
    if (std::ranges::none_of(chosen, named)) {
      std::ranges::copy_if(built, std::back_inserter(chosen), named);
    }
  }
  return chosen;
}

// Sessions keep pointers into a domain, so it lives as long as the process.
Domain* create_domain(const Api& api, const Choice& choice) {
  const std::vector<Operator> operators = chosen_operators(choice);
  const char* provider = choice ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  Domain* domain;
  check(api, api.CreateCustomOpDomain("ai.gemkiln", &domain));
  auto* registered = new std::deque<Registered>;
  for (const Operator& op : operators) {
    check(api, api.CustomOpDomain_Add(domain, &registered->emplace_back(api, provider, op)));
  }
  return domain;
}

}  // namespace

GEMKILN_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  static const Api api(base->GetApi(kApiVersion));
  static std::mutex mutex;
  static std::map<Choice, Domain*> domains;
  return as_status(api, [&] {
    const Choice choice = read_choice(api, options);
    if (choice == "") return;
    const std::lock_guard lock(mutex);
    Domain*& domain = domains[choice];
    if (!domain) domain = create_domain(api, choice);
    check(api, api.AddCustomOpDomain(options, domain));
  });
}

// The name of the index-th operator that has a CUDA kernel; null past the last.
GEMKILN_EXPORT const char* gemkiln_cuda_operator(size_t index) {
  const std::vector<Operator> operators = cuda_operators();
  return index < operators.size() ? operators[index].name : nullptr;
}

GEMKILN_EXPORT const char* gemkiln_cuda_build() { return cuda::build_description(); }

// The name of the index-th shortcut; null past the last.
GEMKILN_EXPORT const char* gemkiln_shortcut(size_t index) { return shortcut_name(index); }

// The name of the index-th fastest instruction set that this processor runs; null past the last.
GEMKILN_EXPORT const char* gemkiln_instruction_set(size_t index) {
  const std::vector<Kernels>& sets = supported_kernels();
  return index < sets.size() ? sets[index].name : nullptr;
}

}  // namespace gemkiln::ort
