#include "model/tensor_parallel/nccl_api.hpp"

#include <dlfcn.h>

#include <atomic>

#include "core/fail.hpp"
#include "jit/toolkit.hpp"

namespace kjit::nccl {
namespace {

std::atomic<const Api*> substitute_table = nullptr;

/// One that the process has loaded, as PyTorch does, comes first.
void* open_library() {
  constexpr const char* name = "libnccl.so.2";
  if (void* loaded = ::dlopen(name, RTLD_NOW | RTLD_LOCAL)) return loaded;
  for (const fs::path& path : jit::find_libraries(std::array<std::string_view, 1>{name})) {
    if (void* found = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return found;
  }
  fail<Unavailable>(
      "NCCL was not found. Install libnccl2 or, for Python, PyTorch with CUDA; or add the folder of {} to "
      "LD_LIBRARY_PATH",
      name);
}

Api load() {
  void* library = open_library();
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(::dlsym(library, name));
    if (function == nullptr) fail<Unavailable>("this NCCL has no {}; kjit needs 2.14 or newer", name);
  };
  Api table{};
  find(table.GetUniqueId, "ncclGetUniqueId");
  find(table.CommInitRankConfig, "ncclCommInitRankConfig");
  find(table.CommGetAsyncError, "ncclCommGetAsyncError");
  find(table.AllReduce, "ncclAllReduce");
  find(table.CommFinalize, "ncclCommFinalize");
  find(table.CommDestroy, "ncclCommDestroy");
  find(table.CommAbort, "ncclCommAbort");
  find(table.GetErrorString, "ncclGetErrorString");
  return table;
}

}  // namespace

const Api& api() {
  if (const Api* table = substitute_table) return *table;
  static const Api loaded = load();
  return loaded;
}

void substitute(const Api* table) noexcept { substitute_table = table; }

}  // namespace kjit::nccl
