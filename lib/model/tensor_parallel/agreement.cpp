#include <fmt/format.h>

#include <algorithm>

#include <kjit/core/version.hpp>

#include "core/hash.hpp"
#include "core/json_file.hpp"
#include "model/tensor_parallel/ranks_state.hpp"
#include "model/tensor_parallel/split.hpp"

namespace kjit::models {
namespace {

/// A few bytes from the middle of each tensor tell a model from its fine-tune.
std::string sample_of(const Shards& files) {
  constexpr std::uint64_t most = 64;
  std::vector<std::string> names = files.names();
  std::ranges::sort(names);
  Hasher hasher;
  for (const std::string& name : names) {
    const StoredTensor& tensor = files.tensor(name);
    std::string bytes(std::min(most, tensor.bytes()), '\0');
    files.read(name, {}, (tensor.bytes() - bytes.size()) / 2, std::as_writable_bytes(std::span{bytes}));
    hasher.add(name).add(tensor.dtype).add(to_string(tensor.shape)).add(bytes);
  }
  return hasher.hex();
}

}  // namespace

Checkpoint open_together(const fs::path& folder, const Ranks& ranks, bool on_gpu) {
  detail::RanksState& all = state_of(ranks);
  std::optional<Checkpoint> checkpoint;
  std::string sample;
  try {
    sample = sample_of(checkpoint.emplace(folder).files());
  } catch (const Error&) {
    all.gather(1);
    throw;
  }
  const std::vector<std::int64_t> failed = all.gather(0);
  if (const auto other = std::ranges::find(failed, 1); other != failed.end())
    fail("rank {} cannot open the model, and says why", other - failed.begin());

  all.require_same(
      {{"kjit's version", std::string{version()}},
       {"whether the model is on a GPU", on_gpu ? "yes" : "no"},
       {"config.json", with_json_file(folder / "config.json", [](const Json& json) { return json.dump(); })},
       {"the end tokens", fmt::to_string(fmt::join(checkpoint->config().end_tokens, " "))},
       {"the model's tensors", sample}});
  if (ranks.rank() == 0) checkpoint->warn_of_unused(checkpoint->config());
  return std::move(*checkpoint);
}

}  // namespace kjit::models
