// A LoRA adapter of PEFT's, as changes to a checkpoint's tensors.
#pragma once

#include "model/checkpoint.hpp"

namespace kjit::models {

inline constexpr const char* adapter_config_name = "adapter_config.json";
inline constexpr const char* adapter_file_name = "adapter_model.safetensors";

bool has_adapter(const fs::path& folder);

/// By stored name. Throws unless every tensor of the adapter has a place in the checkpoint. Keys that are
/// only notes are added to `unused`.
std::map<std::string, Patch> read_adapter(const fs::path& folder, const Checkpoint& checkpoint,
                                          std::vector<std::string>& unused);

}  // namespace kjit::models
