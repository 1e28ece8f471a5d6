// Holds the megakernel to the composed engine, on a kind of GPU that it is not known to be right on.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "engine/megakernel/phase_list.hpp"

namespace kjit::models {

class Runner;

/// Of a few fixed tokens, in passes of `width`, after a prompt of others.
std::vector<float> probe_logits(detail::CacheState& cache, DecoderEngine engine, int width);

/// The root mean square, over the spread of the `expected`. If those are not finite, they show none.
double relative_difference(std::span<const float> found, std::span<const float> expected);

/// A model's, so that each of its kernels is checked once.
class EngineChecks {
 public:
  /// Why the runner's megakernel for passes of so many tokens is not to be trusted, or nothing.
  std::optional<std::string> doubt(const Runner& runner, int tokens);

 private:
  std::mutex mutex_;
  std::map<MegakernelShape, std::optional<std::string>> doubts_;
};

}  // namespace kjit::models
