#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/kernel_names.hpp"
#include "runtime/kernel_state.hpp"

namespace kjit {
namespace {

[[noreturn]] void fail_without(const Binary& binary, std::string_view name) {
  std::vector<std::string> names;
  for (const KernelResources& kernel : binary.kernels()) names.push_back(jit::readable_name(kernel.name));
  fail("the program has no kernel {} (a template needs its arguments); it has: {}", quote(name),
       names.empty() ? "none" : join(names));
}

}  // namespace

Kernel Module::kernel(std::string_view name) const {
  const bool is_new_template =
      instantiate_ && name.find('<') != std::string_view::npos && !jit::find_symbol(state_of(binary_), name);
  const Binary binary = is_new_template ? instantiate_(name) : binary_;
  const std::optional<std::string> symbol = jit::find_symbol(state_of(binary), name);
  if (!symbol || std::ranges::count(binary.kernels(), *symbol, &KernelResources::name) == 0)
    fail_without(binary, name);
  auto kernel = std::make_shared<detail::KernelState>();
  kernel->name = name;
  if (!state_)
    fail<Unavailable>("{} was compiled for a target alone; to run it, give the Compiler a Context", name);
  kernel->context = state_;
  kernel->parameters = jit::parse_parameters(binary.ptx(), *symbol).value();
  if (instantiate_)
    kernel->declared = jit::declared_parameters(binary.source(), *symbol, kernel->parameters.size());
  kernel->hopper_or_newer = binary.arch() >= Arch::sm_90a;

  const auto cuda = state_->enter();
  CUfunction& function = kernel->function;
  cuda->ModuleGetFunction(&function, state_->load(binary, state_of(binary).cubin_of(*symbol)),
                          symbol->c_str());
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
