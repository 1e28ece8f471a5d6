#include "driver/api.hpp"

#include <dlfcn.h>

#include <atomic>

#include "core/fail.hpp"

namespace kjit::driver {
namespace {

std::atomic<const Api*> substituted = nullptr;

std::string describe(const Api& table, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  table.GetErrorName.unchecked(result, &name);
  table.GetErrorString.unchecked(result, &meaning);
  if (name == nullptr || meaning == nullptr) return fmt::format("error {}", static_cast<int>(result));
  return fmt::format("{} ({})", name, meaning);
}

template <class Pointer>
void resolve(PFN_cuGetProcAddress_v12000 get_address, Function<Pointer>& function, int version) {
  void* address = nullptr;
  // A missing symbol is reported as success with a null address.
  if (get_address != nullptr)
    get_address(function.name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  if (address == nullptr) {
    fail<Unavailable>("the NVIDIA driver has no {}; update it to one for CUDA 12.4 or newer", function.name);
  }
  function.unchecked = reinterpret_cast<Pointer>(address);
}

Api load() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail<Unavailable>(
        "no NVIDIA driver: libcuda.so.1 could not be loaded. Install the driver, or start the container with "
        "--gpus all");
  }
  const auto get_address =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(::dlsym(library, "cuGetProcAddress_v2"));

  Api table;
#define KJIT_RESOLVE(name, version) resolve(get_address, table.name, version);
  KJIT_DRIVER_FUNCTIONS(KJIT_RESOLVE)
#undef KJIT_RESOLVE

  if (const CUresult result = table.Init.unchecked(0); result != CUDA_SUCCESS) {
    fail<Unavailable>("no usable GPU: cuInit gave {}. Check nvidia-smi and CUDA_VISIBLE_DEVICES",
                      describe(table, result));
  }
  return table;
}

}  // namespace

const Api& api() {
  if (const Api* table = substituted.load(std::memory_order_acquire)) return *table;
  static const Api table = load();
  return table;
}

int major_version() {
  int version = 0;
  api().DriverGetVersion(&version);
  return version / 1000;
}

void substitute(const Api* table) noexcept { substituted.store(table, std::memory_order_release); }

void fail_call(CUresult result, const char* call) {
  const std::string message = fmt::format("{} failed with {}", call, describe(api(), result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory{result, message};
  throw DriverError{result, message};
}

}  // namespace kjit::driver
