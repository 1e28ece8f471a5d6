#pragma once

#include <map>
#include <mutex>
#include <optional>

#include <kjit/runtime/compiler.hpp>

namespace kjit::python {

/// A device's context, kept to the end of the process like those of the tensors' libraries.
const Context& context_of(int device);

/// One set of options, and the Compiler that it gives for each GPU or target.
class Compilers {
 public:
  explicit Compilers(CompilerOptions options) : options_{std::move(options)} {}

  const CompilerOptions& options() const noexcept { return options_; }

  Compiler for_device(int device);
  Compiler for_arch(Arch arch);

 private:
  CompilerOptions options_;
  std::mutex mutex_;
  std::map<int, Compiler> by_device_;
  std::map<Arch, Compiler> by_arch_;
};

}  // namespace kjit::python
