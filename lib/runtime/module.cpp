#include "core/fail.hpp"
#include "core/text.hpp"
#include "runtime/kernel_state.hpp"

namespace kjit {
namespace {

const KernelResources& find_kernel(const Binary& binary, std::string_view name) {
  std::vector<std::string_view> names;
  for (const KernelResources& kernel : binary.kernels()) {
    if (kernel.name == name) return kernel;
    names.push_back(kernel.name);
  }
  fail("the program has no kernel {} (is it extern \"C\"?); it has: {}", quote(name),
       names.empty() ? "none" : join(names));
}

}  // namespace

Kernel Module::kernel(std::string_view name) const {
  auto kernel = std::make_shared<detail::KernelState>();
  kernel->name = find_kernel(binary_, name).name;
  if (!state_)
    fail<Unavailable>("{} was compiled for a target alone; to run it, give the Compiler a Context", name);
  kernel->context = state_;
  kernel->parameters = jit::parse_parameters(binary_.ptx(), name).value();
  kernel->hopper_or_newer = binary_.arch() >= Arch::sm_90a;

  const auto cuda = state_->enter();
  CUfunction& function = kernel->function;
  cuda->ModuleGetFunction(&function, state_->load(binary_), kernel->name.c_str());
  cuda->FuncLoad(function);  // or the first launch would do it
  cuda->FuncGetAttribute(&kernel->max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function);
  std::vector<std::size_t> sizes;
  for (const jit::Parameter& parameter : kernel->parameters) sizes.push_back(parameter.size);
  state_->note_parameter_sizes(function, std::move(sizes));

  // Opting in to the limits costs a launch nothing, and leaves it no state to change.
  int static_bytes = 0;
  cuda->FuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
  kernel->max_dynamic_shared_bytes =
      state_->device().shared_bytes_per_block - static_cast<std::size_t>(static_bytes);
  cuda->FuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                         static_cast<int>(kernel->max_dynamic_shared_bytes));
  if (kernel->hopper_or_newer)
    cuda->FuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  return detail::Access::make<Kernel>(std::move(kernel));
}

}  // namespace kjit
