// The command line, parsed, and the parts of its commands that need no text. kjit._commands puts them
// together.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "bindings.hpp"
#include "cli/model_inputs.hpp"
#include "eval/corpus.hpp"
#include "eval/scorer.hpp"
#include "ops/spec_checks.hpp"
#include "quant/samples.hpp"

namespace kjit::python {
namespace {

using cli::Options;

/// A command line's words may be any bytes, which Python holds as it does a file's name.
nb::object word_of(const std::optional<std::string>& bytes) {
  return bytes ? nb::steal(PyUnicode_DecodeFSDefaultAndSize(bytes->data(), std::ssize(*bytes))) : nb::none();
}

template <class T>
void add_word(nb::class_<Options>& options, const char* name, T Options::*member) {
  options.def_prop_rw(
      name, [member](const Options& self) { return word_of(self.*member); },
      [member](Options& self, const fs::path& word) { self.*member = word.native(); });
}

void bind_options(nb::module_& module) {
  nb::class_<Options> options{module, "Options"};
#define KJIT_WORD(name) add_word(options, #name, &Options::name)
#define KJIT_VALUE(name) options.def_rw(#name, &Options::name)
  KJIT_WORD(name), KJIT_WORD(model), KJIT_WORD(against), KJIT_WORD(draft_model), KJIT_WORD(prompt),
      KJIT_WORD(system);
  KJIT_WORD(trace), KJIT_WORD(text), KJIT_WORD(window), KJIT_WORD(calibration), KJIT_WORD(calibration_tokens),
      KJIT_WORD(steps);
  KJIT_WORD(host), KJIT_WORD(port), KJIT_WORD(api_key), KJIT_WORD(served_name), KJIT_WORD(max_queue),
      KJIT_WORD(revision), KJIT_WORD(chat_template);
  KJIT_VALUE(cpu), KJIT_VALUE(device), KJIT_VALUE(json), KJIT_VALUE(raw), KJIT_VALUE(random_weights),
      KJIT_VALUE(transformers);
  KJIT_VALUE(allow_special_tokens), KJIT_VALUE(report_cached_tokens), KJIT_VALUE(ranks),
      KJIT_VALUE(sequences), KJIT_VALUE(recorded);
#undef KJIT_VALUE
#undef KJIT_WORD
  options.def_prop_ro("has_tokens", [](const Options& self) { return !self.tokens.empty(); })
      .def("follows", &Options::follows)
      .def(
          "run", [](const Options& self) -> int { return cli::run(self); }, WithoutGil{})
      .def("load_model", cli::load_model, Stoppable{})
      .def(
          "load_decoder",
          [](const Options& self, int max_context) {
            return cli::load_decoder(self, self.model, max_context);
          },
          Stoppable{})
      .def("check_scheduling", cli::check_scheduling)
      .def("load_scheduler", cli::load_scheduler, Stoppable{})
      .def("follow_scheduler", cli::follow_scheduler, WithoutGil{})
      .def("chosen_draws", cli::chosen_draws, nb::arg{}.none())
      .def("chosen_context", cli::chosen_context)
      .def("corpus_prompts", cli::corpus_prompts)
      .def(
          "continue_prompt",
          [](const Options& self, const std::vector<int>& prompt, std::optional<int> end_token,
             nb::handle text_of) {
            Interruptible call;
            cli::continue_prompt(self, prompt, end_token, [&](std::optional<int> token) {
              std::string text;
              call.hold_for([&] { text = nb::cast<std::string>(text_of(token)); });
              return text;
            });
          },
          nb::arg{}, nb::arg{}.none(), nb::arg{});
}

}  // namespace

void bind_commands(nb::module_& module) {
  bind_options(module);
  module.def("parse", [](const std::vector<fs::path>& words) {
    return std::visit([]<class T>(const T& parsed) -> std::variant<Options, int> { return parsed; },
                      cli::parse({words.begin(), words.end()}));
  });
  module.def("count_of",
             [](const std::string& flag, const fs::path& word, int least, int most, const std::string& why) {
               const int count = cli::parse_int(flag, word.native());
               ops::require_range(flag, count, least, most, why);
               return count;
             });
  module.def("describe_checkpoint", [](const fs::path& folder) {
    const models::ModelConfig config = models::Checkpoint{folder}.config();
    return std::tuple{config.vocabulary, config.max_positions, config.end_tokens};
  });
  module.def("corpus_texts", [] {
    std::vector<std::string> texts;
    std::ranges::transform(models::fixed_prompts(), std::back_inserter(texts), &models::CorpusItem::prompt);
    return texts;
  });
  module.attr("most_calibration_tokens") = quant::Samples::most_tokens;

  nb::class_<models::Scorer>(module, "Scorer")
      .def(nb::init<const Model&, const std::optional<Model>&, int, std::vector<int>>(), nb::arg{},
           nb::arg{}.none(), nb::arg{}, nb::arg{})
      .def(
          "add", [](models::Scorer& self, const std::vector<int>& tokens) { self.add(tokens); }, Stoppable{})
      .def(
          "finish",
          [](models::Scorer& self) {
            const auto [tokens, perplexity, divergence, same_top] = self.finish();
            return std::tuple{tokens, perplexity, divergence, same_top};
          },
          Stoppable{});
}

}  // namespace kjit::python
