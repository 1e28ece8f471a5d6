// What several commands make of their options.
#pragma once

#include "cli/commands.hpp"
#include "registry/any_spec.hpp"

namespace kjit::cli {

/// --arch, or the first GPU's target, or sm_90a.
Arch chosen_arch(const Options& options);

/// --gpu-model, or the first GPU's unless a target was named.
CompilerOptions chosen_tuning(const Options& options);

/// Whether a SPEC names a file of CUDA source.
bool is_source(const std::string& name);

/// Such a file, with --set, --kernel and -I.
Program chosen_program(const Options& options, const std::string& file);

Binary compile_source(const Options& options, const Compiler& compiler, const std::string& file);

/// Throws if there are such flags, and no such file.
void require_source_for_flags(const Options& options);

/// The specs in all the files or inline texts, each checked against its limits, so that an error can name its
/// file.
std::vector<registry::AnySpec> chosen_specs(const std::vector<std::string>& files, Arch arch);

/// One set of sizes for each --size, or `defaults` if there is none.
std::vector<ops::Sizes> chosen_sizes(const Options& options, const registry::OpType& type,
                                     std::vector<ops::Sizes> defaults);

/// The GPU of --device. Spec files are read first, so that bad input is reported even with no GPU.
Context chosen_gpu(const Options& options);

}  // namespace kjit::cli
