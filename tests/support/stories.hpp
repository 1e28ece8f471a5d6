// A cache under random use.
#pragma once

#include <map>

#include "support/support.hpp"

namespace kjit::test {

/// What a sequence held before it was cut back or removed, and the logits that it got at some positions.
struct Story {
  std::vector<int> tokens;
  std::map<int, std::vector<float>> rows;
};

/// Adds, feeds, forks, cuts and removes sequences, and ends with none. What is refused must change nothing.
std::vector<Story> play(const Model& model, const CacheOptions& options, unsigned seed, int turns);

/// All their rows, end to end.
std::vector<float> told(const std::vector<Story>& stories);

/// The same rows, from each story's tokens in one feed.
std::vector<float> told_alone(const Model& model, const std::vector<Story>& stories, DType dtype);

/// Tiny models with a recurrent state, with a window and full attention, and with a window alone.
std::vector<std::string> cache_configs();

}  // namespace kjit::test
