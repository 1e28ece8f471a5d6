#include <algorithm>
#include <cctype>

#include "cli/chat.hpp"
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

std::vector<Message> opening_of_chat(const Options& options, Language& language) {
  if (!options.system) return {};
  if (!language.has_chat_template()) fail("--system needs a chat template, and the tokenizer has none");
  return {{"system", *options.system}};
}

Language& open_language(const Options& options, const fs::path& folder) {
  Language& language = language_for(options, "--prompt");
  if (!language.open_tokenizer(folder)) fail("{} has no tokenizer; give --tokens", quote(folder.native()));
  return language;
}

std::vector<int> encode_prompt(const Options& options, const fs::path& folder) {
  if (options.prompt->empty()) return {};
  Language& language = open_language(options, folder);
  std::vector<Message> messages = opening_of_chat(options, language);
  messages.emplace_back("user", *options.prompt);
  return options.raw || !language.has_chat_template()
             ? language.encode(*options.prompt, true)
             : language.encode_chat(messages, options.allow_special_tokens);
}

GenerateOptions chosen_draws(const Options& options, const fs::path& folder) {
  const auto theirs = models::SamplingDefaults::load(folder);
  const auto [temperature, top_k, top_p] = theirs.as_transformers();
  GenerateOptions how{parse_int("--max-tokens", options.max_tokens)};
  ops::require_range("--max-tokens", how.max_tokens, 1, INT32_MAX);
  if (options.do_sample) how = {how.max_tokens, temperature, top_k, top_p};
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
        temperature, top_k, top_p);
  }
  if (!options.temperature && !options.do_sample && (options.top_k || options.top_p))
    log::warn("--top-k and --top-p do nothing without --temperature or --do-sample");
  if (const auto unserved = theirs.unserved_by_decoder(); !unserved.empty())
    log::warn("these settings of generation_config.json are not applied: {}", quote(join(unserved)));
  return how;
}

std::vector<int> chosen_ends(const Options& options, const models::ModelConfig& config) {
  std::vector<int> ends = config.end_tokens;
  if (const auto end = options.tokens.empty() ? options.language->end_token() : std::nullopt)
    ends.push_back(*end);
  return options.ignore_end ? std::vector<int>{} : ends;
}

std::optional<int> chosen_context(const Options& options, const models::ModelConfig& config) {
  if (!options.max_context) return {};
  const int tokens = parse_int("--max-context", *options.max_context);
  ops::require_range("--max-context", tokens, 2, config.max_positions, "the model's max_position_embeddings");
  return tokens;
}

Status start_chat(const Options& options, const fs::path& folder, const models::ModelConfig& config) {
  if (options.trace) fail("--trace needs --prompt or --tokens");
  Language& language = open_language(options, folder);
  if (!language.has_chat_template())
    fail("a chat needs a chat template, and the tokenizer has none; give --prompt");
  GenerateOptions how = chosen_draws(options, folder);
  how.end_tokens = chosen_ends(options, config);
  Decoder decoder = load_decoder(
      options, folder, chosen_context(options, config).value_or(std::min(config.max_positions, 8192)));
  return chat(decoder, language, opening_of_chat(options, language), how, options.allow_special_tokens);
}

}  // namespace

Status generate(const Options& options) {
  const Stopwatch since_start;
  const bool chats = !options.prompt && options.tokens.empty();
  if (chats && options.language == nullptr)
    fail("give --prompt or --tokens; a chat needs the Python package's command");
  if (options.trace && options.trace->empty()) fail("--trace needs a file's name");
  const fs::path folder = chosen_model(options, options.model);
  const auto config = models::ModelConfig::load(folder);
  if (chats) return start_chat(options, folder, config);
  const std::vector<int> prompt =
      options.prompt ? encode_prompt(options, folder) : parse_tokens(options.tokens);
  config.require_tokens(prompt);
  GenerateOptions how = chosen_draws(options, folder);
  how.end_tokens = chosen_ends(options, config);

  // By default it stops where the context ends.
  const std::optional<int> context = chosen_context(options, config);
  const std::int64_t other_tokens = std::ssize(prompt) + (options.trace ? 1 : 0);
  if (const auto room = context.value_or(config.max_positions) - other_tokens;
      room > 0 && options.max_tokens == Options{}.max_tokens)
    how.max_tokens = static_cast<int>(std::min<std::int64_t>(how.max_tokens, room));
  const std::int64_t needed = other_tokens + how.max_tokens;
  if (context && needed > *context)
    fail("the context would be full: {} tokens are needed, and --max-context is {}", needed, *context);
  Decoder decoder = load_decoder(options, folder, context ? *context : needed);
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
  if (options.follows()) return success;

  const auto rate = [](std::size_t tokens, double microseconds) {
    return static_cast<double>(tokens) / microseconds * 1e6;
  };
  fmt::print(stderr, "loaded in {:.2f} s; {} prompt tokens at {:.0f} tokens/s; {} generated{}; engine: {}\n",
             loaded / 1e6, prompt.size(), rate(prompt.size(), times[0] - loaded), times.size(),
             times.size() > 1
                 ? fmt::format(" at {:.1f} tokens/s", rate(times.size() - 1, times.back() - times[0]))
                 : "",
             to_string(decoder.engine()));
  if (const auto [checked, accepted] = decoder.draft_counts(); options.drafts || options.draft_model)
    fmt::print(stderr, "{} of {} drafts were accepted\n", accepted, checked);
  if (options.trace) write_file_atomically(*options.trace, decoder.trace_step(last));
  return success;
}

}  // namespace kjit::cli
