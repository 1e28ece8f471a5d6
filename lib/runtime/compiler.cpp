#include "core/parallel.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit {

detail::CompilerState::CompilerState(Arch target, std::shared_ptr<ContextState> gpu,
                                     const CompilerOptions& options)
    : arch{target},
      context{std::move(gpu)},
      store{options.cache_dir ? *options.cache_dir : jit::default_cache_dir(),
            options.cache_bytes ? *options.cache_bytes : jit::default_cache_bytes()} {}

Module detail::CompilerState::compile(const Program& program, const std::string& spec) {
  return Access::make<Module>(store.get(program, arch, spec), context);
}

Compiler::Compiler(const Context& context, const CompilerOptions& options)
    : state_{std::make_shared<detail::CompilerState>(context.device().arch(), detail::Access::state(context),
                                                     options)} {}

Compiler::Compiler(Arch arch, const CompilerOptions& options)
    : state_{std::make_shared<detail::CompilerState>(arch, nullptr, options)} {}

Arch Compiler::arch() const noexcept { return state_->arch; }

Module Compiler::compile(const Program& program) const { return state_->compile(program, program.name); }

std::vector<Module> Compiler::compile_all(std::span<const Program> programs) const {
  return parallel_map(programs, [this](const Program& program) { return compile(program); });
}

}  // namespace kjit
