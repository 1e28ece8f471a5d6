#pragma once

#include <kjit/runtime/compiler.hpp>

#include "core/access.hpp"
#include "jit/spec_recorder.hpp"
#include "jit/store.hpp"
#include "jit/tuning_store.hpp"

namespace kjit::detail {

/// KJIT_BUNDLE_PATH, split at colons.
std::vector<fs::path> default_bundles();

struct CompilerState {
  CompilerState(Arch target, std::shared_ptr<ContextState> gpu, const CompilerOptions& options);

  /// `spec` is what cache entries and messages call the program.
  Module compile(const Program& program, const std::string& spec);

  bool has_tuning() const { return !store.bundles().empty() || !tunings.empty(); }

  /// A bundle's tuning comes before the tuner's, or the bundle's kernel would go unused.
  std::optional<Json> tuning_for(const std::string& spec_id) const;

  Arch arch;
  std::shared_ptr<ContextState> context;  // null when compiling for a target alone
  jit::Store store;
  jit::TuningStore tunings;
  std::optional<jit::SpecRecorder> recorder;
  std::function<Program(Program)> rewrite;  // for tests that plant a fault in a kernel
};

}  // namespace kjit::detail

namespace kjit {

/// Throws Unavailable, naming `user`, for a Compiler that has a target alone.
Context context_of(const Compiler& compiler, std::string_view user);

/// Of an older target's code, which the driver compiles from its PTX for this GPU.
Compiler compiler_for_older(Arch arch, const Context& context);

}  // namespace kjit
