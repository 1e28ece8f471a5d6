#include <algorithm>

#include <kjit/core/version.hpp>

#include "cli/model_inputs.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "driver/api.hpp"
#include "engine/model_state.hpp"
#include "eval/gate.hpp"
#include "jit/nvrtc.hpp"
#include "model/checkpoint.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::cli {
namespace {

using models::Corpus;
using models::CorpusItem;

int chosen_steps(const Options& options) {
  const int steps = parse_int("--steps", options.steps);
  ops::require_range("--steps", steps, 1, 512);
  return steps;
}

Corpus from_transformers(const Options& options, const Corpus& prompts) {
  if (!options.recorded) need_python("--transformers");
  Corpus corpus = Corpus::from_json(Json::parse(*options.recorded));
  for (std::size_t i = 0; i < corpus.items.size(); ++i) corpus.items[i].prompt = prompts.items.at(i).prompt;
  if (prompts.bound) corpus.bound = prompts.bound;
  return corpus;
}

std::string source_name(DecoderEngine engine) {
  return engine == DecoderEngine::composed ? "kjit" : fmt::format("kjit {}", to_string(engine));
}

std::int64_t context_for(const Corpus& corpus) {
  std::int64_t longest = 0;
  for (const CorpusItem& item : corpus.items) {
    const std::int64_t generated =
        item.generated.empty() ? corpus.most_generated : std::ssize(item.generated);
    longest = std::max(longest, std::ssize(item.prompt_tokens) + generated - 1);
  }
  return longest;
}

/// A verdict on one engine must not come from the other.
Decoder load_gated(const Options& options, const fs::path& folder, const Corpus& corpus,
                   std::optional<DecoderEngine> usual = {}) {
  Decoder decoder = load_decoder(options, folder, context_for(corpus), usual);
  if (options.engine && models::parse_engine(*options.engine) != decoder.engine())
    fail<Unavailable>("--engine is {}, which cannot run here", quote(*options.engine));
  return decoder;
}

Json nvrtc_version(int device) {
  return jit::Nvrtc::find({Context{device}.device().arch(), driver::major_version()}).version();
}

void require_known_tokens(const Corpus& corpus, const models::ModelConfig& config) {
  for (const CorpusItem& item : corpus.items) {
    blaming("prompt " + item.id.dump(), [&] {
      config.require_tokens(item.prompt_tokens);
      config.require_tokens(item.generated);
      for (const models::TopLogits& top : item.steps) config.require_tokens(top.tokens);
    });
  }
}

}  // namespace

std::vector<std::vector<int>> corpus_prompts(const Options& options) {
  const auto config = models::ModelConfig::load(options.model);
  const int most = std::clamp(config.max_positions - chosen_steps(options), 1, models::max_prompt_tokens);
  std::vector<std::vector<int>> prompts = options.sequences.value_or(std::vector<std::vector<int>>{});
  if (prompts.empty()) {
    log::warn("there is no tokenizer at hand, so the prompts' UTF-8 bytes stand for token ids");
    for (const CorpusItem& item : models::fixed_prompts()) {
      std::ranges::transform(item.prompt, std::back_inserter(prompts.emplace_back()),
                             [&](unsigned char byte) { return byte % config.vocabulary; });
    }
  }
  for (std::vector<int>& tokens : prompts) {
    tokens.resize(std::min<std::size_t>(tokens.size(), most));
    config.require_tokens(tokens);
  }
  return prompts;
}

Status corpus_build(const Options& options) {
  Corpus corpus{.most_generated = chosen_steps(options), .bound = options.bound};
  ops::require_not_negative("--bound", options.bound.value_or(0));
  const fs::path folder = chosen_model(options.model);
  const models::Checkpoint checkpoint{folder};
  make_directories(fs::absolute(options.out).parent_path());
  corpus.items = models::fixed_prompts();
  const std::vector<std::vector<int>> prompts = corpus_prompts(options);
  for (std::size_t i = 0; i < corpus.items.size(); ++i) corpus.items[i].prompt_tokens = prompts.at(i);

  if (options.transformers) {
    corpus = from_transformers(options, corpus);
  } else {
    Decoder decoder = load_gated(options, folder, corpus);
    models::record(decoder, corpus, !options.cpu);
    corpus.gpu = options.cpu ? "cpu" : Context{options.device}.device().name;
    corpus.source = source_name(decoder.engine());
    corpus.versions =
        Json::Object{{"kjit", version()}, {"nvrtc", options.cpu ? Json{} : nvrtc_version(options.device)}};
  }
  corpus.git_sha = KJIT_GIT_SHA;
  corpus.model_hash = checkpoint.hash();
  corpus.save(options.out);
  fmt::print("{} prompts from {} on {}, with a logit bound of {:.3g}\n", corpus.items.size(), corpus.source,
             corpus.gpu, *corpus.bound);
  return success;
}

Status corpus_check(const Options& options) {
  Corpus corpus = Corpus::load(options.corpus);
  const auto mode = options.changed_kernel ? models::GateMode::changed_kernel : models::GateMode::exact;
  if (options.changed_kernel && !corpus.bound)
    fail("{} holds no logits, so it serves the exact mode alone", quote(options.corpus));
  if (options.bound) corpus.bound = options.bound;
  ops::require_not_negative("--bound", options.bound.value_or(0));
  const fs::path folder = chosen_model(options.model);
  const models::Checkpoint checkpoint{folder};
  blaming(quote(options.corpus), [&] { require_known_tokens(corpus, checkpoint.config()); });
  if (!corpus.model_hash.empty() && corpus.model_hash != checkpoint.hash())
    log::warn("the corpus was built from other weights than these");

  // The engines round differently, so the exact mode needs the one that made the corpus.
  const bool composed = corpus.source == source_name(DecoderEngine::composed);
  Decoder decoder =
      load_gated(options, folder, corpus, composed ? std::optional{DecoderEngine::composed} : std::nullopt);
  const models::Verdict verdict = models::check(decoder, corpus, mode);
  if (!verdict.failure.empty()) {
    fmt::print("FAIL  {}\n", verdict.failure);
    return failed;
  }
  fmt::print("ok  {} prompts, {} steps{}\n", corpus.items.size(), verdict.steps,
             corpus.bound ? fmt::format("; the largest logit error is {:.3g}, and the bound {:.3g}",
                                        verdict.largest_error, *corpus.bound)
                          : "");
  return success;
}

}  // namespace kjit::cli
