#pragma once

#include <kjit/runtime/compiler.hpp>

#include "core/access.hpp"
#include "jit/store.hpp"

namespace kjit::detail {

struct CompilerState {
  CompilerState(Arch target, std::shared_ptr<ContextState> gpu, const CompilerOptions& options);

  /// `spec` is what cache entries and messages call the program.
  Module compile(const Program& program, const std::string& spec);

  Arch arch;
  std::shared_ptr<ContextState> context;  // null when compiling for a target alone
  jit::Store store;
};

}  // namespace kjit::detail
