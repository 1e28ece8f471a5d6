// A config's `quantization_config`. Each `quant_method` has a file in this folder.
#pragma once

#include "model/families/config_keys.hpp"
#include "model/formats/stored_matrix.hpp"

namespace kjit::models {

class Scheme {
 public:
  virtual ~Scheme() = default;

  /// Whether the config leaves a module plain. Where there are tensors, they decide.
  virtual bool skips(const std::string& module) const = 0;

  /// The tensors of a module that is quantised.
  virtual StoredMatrix describe(const StoredModule& module) const = 0;

  bool scales_cache = false;  // it has scales for a cache in FP8, which one in bf16 does not need
};

/// Null for a folder that has none. Keys that are only notes are added to `unused`.
std::shared_ptr<const Scheme> read_scheme(const fs::path& folder, std::vector<std::string>& unused);
std::shared_ptr<const Scheme> parse_scheme(const Json& json, std::vector<std::string>& unused);

namespace formats {
std::shared_ptr<const Scheme> auto_round(Keys& keys);
std::shared_ptr<const Scheme> awq(Keys& keys);
std::shared_ptr<const Scheme> compressed_tensors(Keys& keys);
std::shared_ptr<const Scheme> fine_grained_fp8(Keys& keys);
std::shared_ptr<const Scheme> gptq(Keys& keys);
std::shared_ptr<const Scheme> modelopt(Keys& keys);
std::shared_ptr<const Scheme> mxfp4(Keys& keys);
std::shared_ptr<const Scheme> own(Keys& keys);

inline constexpr int own_version = 1;

/// A key's word, which must be one of these. The first is the default.
std::string one_of(Keys& keys, std::string_view key, std::initializer_list<std::string_view> served);

std::vector<std::string> names_in(Keys& keys, std::string_view key);

/// The output head, or a module that has one of these in its name.
bool is_head_or_listed(const std::string& module, std::span<const std::string> listed = {});

/// `group_size`, with 0 for all of a row.
int read_group_size(Keys& keys, std::optional<int> usual = {});

/// Blocks of any other size are refused.
inline constexpr int fp8_block = 128;
void require_fp8_blocks(Keys& keys, std::string_view key);

/// What the tools that write GPTQ's and AWQ's layouts say of how they did it, and of what is to run it.
void pass_over_making(Keys& keys);

/// The names that a config may give a stored module: transformers' own, and then those of its other classes
/// and older releases.
std::vector<std::string> names_of(const std::string& module);

/// As transformers names a tensor in memory, in a model for text alone.
std::string plain_name(const std::string& name);
}  // namespace formats

}  // namespace kjit::models
