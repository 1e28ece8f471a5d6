#include <algorithm>
#include <cctype>

#include "cli/model_inputs.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "models/config.hpp"
#include "models/generation.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::cli {
namespace {

std::vector<int> parse_tokens(const std::vector<std::string>& lists) {
  std::string all = join(lists, ",");
  std::ranges::replace_if(
      all, [](unsigned char letter) { return std::isspace(letter) != 0 || letter == '[' || letter == ']'; },
      ',');
  std::vector<int> tokens;
  for (const std::string_view piece : split(all, ',')) tokens.push_back(parse_int("--tokens", piece));
  return tokens;
}

std::vector<int> encode_prompt(const Options& options, const fs::path& folder) {
  if (options.prompt->empty()) return {};
  Language& language = language_for(options, "--prompt");
  if (!language.open_tokenizer(folder)) fail("{} has no tokenizer; give --tokens", quote(folder.native()));
  return language.encode(*options.prompt, true, !options.raw);
}

void show(std::string_view text) {
  fmt::print("{}", text);
  flush_output();
}

GenerateOptions chosen_draws(const Options& options, const fs::path& folder) {
  const auto theirs = models::SamplingDefaults::load(folder);
  GenerateOptions how{parse_int("--max-tokens", options.max_tokens)};
  ops::require_range("--max-tokens", how.max_tokens, 1, INT32_MAX);
  if (options.do_sample) how = {how.max_tokens, theirs.temperature, theirs.top_k, theirs.top_p};
  how.temperature = options.temperature.value_or(how.temperature);
  if (options.top_k) how.top_k = trim(*options.top_k) == "-1" ? 0 : parse_int("--top-k", *options.top_k);
  how.top_p = options.top_p.value_or(how.top_p);
  how.seed = blaming("--seed", [&] { return parse_count(options.seed); });
  const ops::Draw draw{how.temperature, how.top_k, how.top_p, how.seed};

  const bool all_chosen =
      options.temperature && (draw.inverse_temperature == 0 || (options.top_k && options.top_p));
  if (theirs.do_sample && !options.do_sample && !all_chosen) {
    log::warn(
        "generation_config.json samples with temperature {}, top_k {} and top_p {}; give --do-sample to use "
        "those",
        theirs.temperature, theirs.top_k, theirs.top_p);
  }
  if (!options.temperature && !options.do_sample && (options.top_k || options.top_p))
    log::warn("--top-k and --top-p do nothing without --temperature or --do-sample");
  if (!theirs.unserved.empty())
    log::warn("these settings of generation_config.json are not applied: {}", quote(join(theirs.unserved)));
  return how;
}

}  // namespace

Status generate(const Options& options) {
  const Stopwatch since_start;
  if (!options.prompt && options.tokens.empty()) fail("give --prompt or --tokens");
  if (options.trace && options.trace->empty()) fail("--trace needs a file's name");
  const fs::path folder = chosen_model(options);
  const auto config = models::ModelConfig::load(folder);
  const std::vector<int> prompt =
      options.prompt ? encode_prompt(options, folder) : parse_tokens(options.tokens);
  config.require_tokens(prompt);
  GenerateOptions how = chosen_draws(options, folder);
  how.end_tokens = config.end_tokens;
  if (const auto end = options.prompt ? options.language->end_token() : std::nullopt)
    how.end_tokens->push_back(*end);
  if (options.ignore_end) how.end_tokens->clear();

  // By default it stops where the model's context ends.
  const std::int64_t other_tokens = std::ssize(prompt) + (options.trace ? 1 : 0);
  if (const auto room = config.max_positions - other_tokens;
      room > 0 && options.max_tokens == Options{}.max_tokens)
    how.max_tokens = static_cast<int>(std::min<std::int64_t>(how.max_tokens, room));
  Decoder decoder = load_decoder(options, folder, other_tokens + how.max_tokens);
  if (options.trace) {
    if (decoder.engine() != DecoderEngine::megakernel)
      fail("--trace needs the megakernel, and the engine is {}", to_string(decoder.engine()));
    make_directories(fs::absolute(*options.trace).parent_path());
  }

  const double loaded = since_start.microseconds();
  std::vector<double> times;
  how.on_token = [&](int token) {
    times.push_back(since_start.microseconds());
    show(options.prompt ? options.language->decode(token)
                        : fmt::format("{}{}", times.size() > 1 ? "," : "", token));
    return true;
  };
  const int last = decoder.generate(prompt, how).back();
  show((options.prompt ? options.language->decode({}) : "") + '\n');

  const auto rate = [](std::size_t tokens, double microseconds) {
    return static_cast<double>(tokens) / microseconds * 1e6;
  };
  fmt::print(stderr, "loaded in {:.2f} s; {} prompt tokens at {:.0f} tokens/s; {} generated{}; engine: {}\n",
             loaded / 1e6, prompt.size(), rate(prompt.size(), times[0] - loaded), times.size(),
             times.size() > 1
                 ? fmt::format(" at {:.1f} tokens/s", rate(times.size() - 1, times.back() - times[0]))
                 : "",
             to_string(decoder.engine()));
  if (options.trace) write_file_atomically(*options.trace, decoder.trace_step(last));
  return success;
}

}  // namespace kjit::cli
