#include "compilers.hpp"

#include "core/fork_delay.hpp"

namespace kjit::python {

const Context& context_of(int device) {
  static std::mutex mutex;
  static auto* const contexts = new std::map<int, Context>;
  const std::scoped_lock lock{mutex};
  return contexts->try_emplace(device, device).first->second;
}

Compiler Compilers::for_device(int device) {
  const Context& context = context_of(device);
  const std::scoped_lock lock{mutex_};
  return by_device_.try_emplace(device, context, options_).first->second;
}

Compiler Compilers::for_arch(Arch arch) {
  const ForkDelay delay;
  const std::scoped_lock lock{mutex_};
  return by_arch_.try_emplace(arch, arch, options_).first->second;
}

}  // namespace kjit::python
