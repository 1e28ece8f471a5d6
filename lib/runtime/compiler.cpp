#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/context_state.hpp"

namespace kjit {
namespace detail {
namespace {

fs::path cache_dir(const CompilerOptions& options) {
  return options.cache_dir ? *options.cache_dir : jit::default_cache_dir();
}

fs::path tuning_dir(const CompilerOptions& options) {
  if (options.tuning_dir) return *options.tuning_dir;
  return environment("KJIT_TUNING_DIR").value_or(cache_dir(options) / "tuning");
}

jit::StoreSettings store_settings(Arch arch, bool has_gpu, const CompilerOptions& options) {
  return {.arch = arch,
          .driver_major = has_gpu ? driver::major_version() : 0,
          .cache_dir = cache_dir(options),
          .cache_bytes = options.cache_bytes ? *options.cache_bytes : jit::default_cache_bytes(),
          .bundles = options.bundles ? *options.bundles : default_bundles(),
          .no_compile = options.no_compile ? *options.no_compile : environment_flag("KJIT_NO_COMPILE"),
          .line_info = options.line_info ? *options.line_info : environment_flag("KJIT_LINE_INFO")};
}

Arch target_for(const Device& device, const CompilerOptions& options) {
  const std::optional<std::string> named = environment("KJIT_ARCH");
  if (!options.arch && !named) return device.arch();
  const Arch arch = options.arch ? *options.arch : blaming("KJIT_ARCH", [&] { return parse_arch(*named); });
  if (arch != device.arch() && compute_capability(arch) != device.compute_capability)
    fail("arch: {} does not run {}, but {}", device.name, to_string(arch), to_string(device.arch()));
  return arch;
}

}  // namespace

std::vector<fs::path> default_bundles() {
  const std::string list = environment("KJIT_BUNDLE_PATH").value_or("");
  const auto folders = split(list, ':');
  return {folders.begin(), folders.end()};
}

CompilerState::CompilerState(Arch target, std::shared_ptr<ContextState> gpu, const CompilerOptions& options)
    : arch{target},
      context{std::move(gpu)},
      store{store_settings(target, context != nullptr, options)},
      tunings{tuning_dir(options), target,
              options.gpu_model || !context ? options.gpu_model : context->device().name} {
  const fs::path record = options.record.value_or(environment("KJIT_RECORD").value_or(""));
  if (!record.empty()) recorder.emplace(record);
}

Module CompilerState::compile(const Program& program, const std::string& spec) {
  return Access::make<Module>(rewrite ? store.get(rewrite(program), spec) : store.get(program, spec),
                              context);
}

std::optional<Json> CompilerState::tuning_for(const std::string& spec_id) const {
  for (const jit::Bundle& bundle : store.bundles()) {
    if (const Json* tuning = bundle.tuning_for(spec_id, arch)) return *tuning;
  }
  return tunings.find(spec_id);
}

}  // namespace detail

Compiler::Compiler(const Context& context, const CompilerOptions& options)
    : state_{std::make_shared<detail::CompilerState>(detail::target_for(context.device(), options),
                                                     detail::Access::state(context), options)} {}

Compiler::Compiler(Arch arch, const CompilerOptions& options)
    : state_{std::make_shared<detail::CompilerState>(arch, nullptr, options)} {}

Arch Compiler::arch() const noexcept { return state_->arch; }

Module Compiler::compile(const Program& program) const {
  const auto instantiate = [state = state_, program](std::string_view name) {
    Program one = program;
    one.kernels = {std::string{name}};
    return state->compile(one, one.name).binary();
  };
  return detail::Access::make<Module>(state_->compile(program, program.name).binary(), state_->context,
                                      instantiate);
}

std::vector<Module> Compiler::compile_all(std::span<const Program> programs) const {
  return parallel_map(programs, [this](const Program& program) { return compile(program); });
}

Compiler compiler_for_older(Arch arch, const Context& context) {
  const Device& device = context.device();
  if (arch != device.arch() && (arch > device.arch() || arch > Arch::sm_89))
    fail("arch: {} runs {}, and the code of older targets up to sm_89; got {}", device.name,
         to_string(device.arch()), to_string(arch));
  Compiler compiler{arch};
  state_of(compiler).context = detail::Access::state(context);
  return compiler;
}

Context context_of(const Compiler& compiler, std::string_view user) {
  const auto& context = state_of(compiler).context;
  if (!context) fail<Unavailable>("{} needs a Compiler that has a Context", user);
  return Context{context->device().ordinal};
}

}  // namespace kjit
