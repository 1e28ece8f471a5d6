#pragma once

#include <kjit/registry/bundle.hpp>

#include "model/config.hpp"

namespace kjit::registry {

/// In a bundle, the `spec` of a model's kernels that are no ops.
inline constexpr std::string_view megakernel_item = "megakernel";

/// As `write_bundle`, with each model's ops, and where that can serve its megakernel, for each count of
/// blocks in `grids`. With none, each target has its usual one.
std::size_t write_model_bundle(const fs::path& folder, const BundleContents& contents,
                               std::span<const models::ModelConfig> configs, std::span<const int> grids,
                               const CompilerOptions& options);

}  // namespace kjit::registry
