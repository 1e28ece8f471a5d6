#include "support/stories.hpp"

#include "support/random_model.hpp"

namespace kjit::test {
namespace {

class Player {
 public:
  Player(const Model& model, const CacheOptions& options, unsigned seed)
      : model_{model}, cache_{model, options}, engine_{options.engine}, random_{seed} {}

  std::vector<Story> play(int turns) {
    const int all_free = cache_.free_tokens();
    for (int turn = 0; turn < turns; ++turn) {
      const int free = cache_.free_tokens();
      if (message_of<InvalidArgument>([&] { act(); }) != "nothing was thrown")
        REQUIRE(cache_.free_tokens() == free);
      for (const auto& [id, story] : live_) REQUIRE(cache_.length(id) == story.tokens.size());
    }
    while (!live_.empty()) remove(live_.begin()->first);
    CHECK(cache_.free_tokens() == all_free);
    if (engine_) CHECK(small_passes_ > 0);
    return ended_;
  }

 private:
  void act() {
    const int choice = live_.empty() ? 0 : random_.between(0, 11);
    if (choice == 0) return static_cast<void>(live_[cache_.add()]);
    const auto& [id, story] =
        *std::next(live_.begin(), random_.between(0, static_cast<int>(live_.size()) - 1));
    if (choice <= 2) return static_cast<void>(live_.emplace(cache_.fork(id), Story{story.tokens}));
    if (choice == 3) return remove(id);
    if (choice == 4) return cut(id, std::max(cache_.length(id) - random_.one_of({1, 20, 200, 1000}), 0));
    feed(choice >= 9);
  }

  void remove(SequenceId id) {
    cache_.remove(id);
    ended_.push_back(live_.extract(id).mapped());
  }

  void cut(SequenceId id, int length) {
    cache_.truncate(id, length);
    Story& story = live_.at(id);
    ended_.push_back(story);
    story.tokens.resize(length);
    story.rows.clear();
  }

  void feed(bool single_tokens) {
    std::map<SequenceId, std::vector<int>> tokens;
    std::vector<Feed> batch;
    for (const auto& [id, story] : live_) {
      if (random_.between(0, 3) == 0) continue;
      const int count = single_tokens ? 1 : random_.between(1, random_.one_of({1, 9, 170}));
      tokens[id] = random_tokens(count, random_.between(0, 1000));
      const Feed feed{id, tokens[id], single_tokens ? 1 : std::min(count, random_.one_of({0, 1, 1, 40}))};
      batch.insert(random_.coin() ? batch.begin() : batch.end(), feed);
    }
    model_.forward(cache_, batch);
    if (engine_ && single_tokens && !batch.empty()) {
      REQUIRE(cache_.engine() == *engine_);
      ++small_passes_;
    }
    const std::vector<float> logits = cache_.logits();
    auto row = logits.begin();
    for (const Feed& feed : batch) {
      Story& story = live_.at(feed.sequence);
      story.tokens.insert(story.tokens.end(), feed.tokens.begin(), feed.tokens.end());
      for (int back = feed.logits; back > 0; --back, row += model_.vocabulary())
        story.rows[static_cast<int>(story.tokens.size()) - back].assign(row, row + model_.vocabulary());
    }
    REQUIRE(row == logits.end());
  }

  const Model& model_;
  Cache cache_;
  std::optional<DecoderEngine> engine_;
  int small_passes_ = 0;
  Random random_;
  std::map<SequenceId, Story> live_;
  std::vector<Story> ended_;
};

}  // namespace

std::vector<Story> play(const Model& model, const CacheOptions& options, unsigned seed, int turns) {
  return Player{model, options, seed}.play(turns);
}

std::vector<float> told(const std::vector<Story>& stories) {
  std::vector<float> all;
  for (const Story& story : stories) {
    for (const auto& [position, row] : story.rows) all.insert(all.end(), row.begin(), row.end());
  }
  return all;
}

std::vector<float> told_alone(const Model& model, const std::vector<Story>& stories, DType dtype) {
  Cache cache{model, {.sequences = 1, .dtype = dtype}};
  std::vector<float> all;
  for (const Story& story : stories) {
    if (story.rows.empty()) continue;
    const SequenceId sequence = cache.add();
    const int first = story.rows.begin()->first;
    model.forward(cache,
                  std::array{Feed{sequence, story.tokens, static_cast<int>(story.tokens.size()) - first}});
    const std::vector<float> logits = cache.logits();
    for (const auto& [position, row] : story.rows)
      std::copy_n(&logits[(position - first) * row.size()], row.size(), std::back_inserter(all));
    cache.remove(sequence);
  }
  return all;
}

std::vector<std::string> cache_configs() {
  const auto with = [](std::string_view keys) {
    return fmt::format(
        R"({{"vocab_size": 301, "max_position_embeddings": 4096, "num_hidden_layers": 2, "hidden_size": 32,
        "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, {}}})",
        keys);
  };
  return {
      with(
          R"("model_type": "qwen3_5", "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_key_head_dim": 16,
                  "linear_num_value_heads": 2, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 4)"),
      with(R"("model_type": "gemma3_text", "sliding_window": 20, "sliding_window_pattern": 2,
                  "query_pre_attn_scalar": 16, "final_logit_softcapping": 5)"),
      with(R"("model_type": "mistral", "sliding_window": 130)")};
}

}  // namespace kjit::test
