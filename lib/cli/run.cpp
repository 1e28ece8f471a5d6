// The command line's grammar. Only this file includes CLI11, which is slow to compile.

#include <fmt/core.h>
#include <CLI/CLI.hpp>

#include <algorithm>

#include <kjit/core/version.hpp>
#include <kjit/models/decoder.hpp>

#include "cli/commands.hpp"
#include "cli/vllm_flags.hpp"
#include "core/fail.hpp"

namespace kjit::cli {
namespace {

using Command = Status (*)(const Options&);

constexpr const char* model_help = "A Hugging Face folder or, with the Python package, a hub name";

Status serve(const Options& /*options*/) { need_python("serve", "serve"); }
Status perplexity(const Options& /*options*/) { need_python("perplexity"); }

bool takes_specs(CLI::App* command) {
  return !command
              ->get_options([](const CLI::Option* option) { return option->get_name().starts_with("SPEC"); })
              .empty();
}

class Grammar {
 public:
  Grammar() {
    app_.set_version_flag("--version", std::string{version()});
    app_.require_subcommand(1);
    app_.footer("Exit status: 0, 1 for a failed check or a missing GPU, 2 for bad input.");

    json(add(app_, "list", "Show the ops, their fields and defaults", list));

    CLI::App* command =
        add(app_, "compile", "Compile specs or .cu files into the cache, and print their keys", compile);
    json(arch(programs(specs(command, true))));

    command =
        arch(programs(add(app_, "inspect", "Show a kernel's resource use, source, PTX or SASS", inspect)));
    command->add_option("SPEC|KEY", options_.specs, "A spec, a .cu file, or the start of a cache key")
        ->required();
    auto* source = command->add_flag("--source", options_.source, "Print the config, source and headers");
    auto* ptx = command->add_flag("--ptx", options_.ptx, "Print the PTX")->excludes(source);
    command->add_flag("--sass", options_.sass, "Print the SASS")->excludes(source, ptx);
    repeated(command, "--expect", options_.expect, "MNEMONIC",
             "Fail unless the SASS has this, such as IMMA.SP");

    on_gpu(specs(add(app_, "check", "Compare ops with float64 on the GPU; all samples by default", check),
                 false));
    add_bench();

    command = add(app_, "report", "Write what a run shows of an op, and what may be claimed of it", report);
    on_gpu(arch(specs(command, true)))
        ->add_option("--out", options_.out, "The folder for report.json and report.md")
        ->required();

    command =
        add(app_, "tune", "Find each spec's fastest plan on the GPU, for later compiles and bundles", tune);
    json(on_gpu(specs(command, true)))->add_flag("--dry-run", options_.dry_run, "Store nothing");

    command = gpu_model(add(app_, "bundle", "Build kernels into a folder for KJIT_BUNDLE_PATH", bundle));
    programs(command)->add_option("SPEC", options_.specs, "Specs, .cu files, or bundles to build anew");
    repeated(command, "--model", options_.models, "FOLDER",
             "Add a model's ops and megakernel, from its config.json");
    command
        ->add_option("--blocks", options_.blocks,
                     "The megakernel's grids; by default the multiprocessors of each target's GPU")
        ->type_name("N,...")
        ->needs("--model");
    repeated(command, "--arch", options_.archs, "A,...", "The targets; by default the GPU's");
    command->add_option("--out", options_.out, "The bundle's folder")->required();

    add_generate();
    add_serve();
    add_perplexity();
    add_quantize();
    add_corpus();

    CLI::App& cache = *app_.add_subcommand("cache", "Look after the disk cache")->require_subcommand(1);
    json(add(cache, "ls", "List the entries, most recently used first", cache_ls));
    add(cache, "verify", "Check every entry's checksum", cache_verify);
    add(cache, "prune", "Remove damaged entries, and the least recently used down to the size limit",
        cache_prune)
        ->add_option("--max-size", options_.max_size, "In place of the limit: 200M, or 0 to empty the cache");
    add(cache, "path", "Print the cache's folder", cache_path);

    command = add(app_, "doctor", "Say what was found or is missing, and the remedy", doctor);
    command->add_flag("--gpu", options_.gpu,
                      "Also check some ops and both engines on the GPU, in about a minute");
    command->add_option("--device", options_.device, "Which GPU")->needs("--gpu");

    // Last, or every command would inherit the line on specs.
    const std::string footer =
        "A SPEC is JSON, inline or in a file, of one spec or an array of them; `kjit list` shows the "
        "fields.\n" +
        app_.get_footer();
    for (CLI::App* each : app_.get_subcommands(takes_specs)) each->footer(footer);
    app_.footer(footer);
  }

  std::variant<Options, Status> parse(std::vector<std::string> arguments) {
    try {
      const bool word_first = !arguments.empty() && !arguments[0].starts_with('-');
      if (word_first &&
          app_.get_subcommands([&](CLI::App* known) { return known->check_name(arguments[0]); }).empty()) {
        throw CLI::ExtrasError{"Unknown command: " + arguments[0], bad_input};
      }
      // CLI11 would cut an array of specs at its commas.
      for (std::string& word : arguments) {
        if (word_first && word.starts_with('[') && word.find('{') != std::string::npos &&
            takes_specs(app_.get_subcommand(arguments[0])))
          word.insert(0, " ");
      }
      std::ranges::reverse(arguments);  // CLI11 takes them from the back
      app_.parse(arguments);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? success : bad_input;
    }
    return options_;
  }

 private:
  CLI::App* add(CLI::App& parent, const std::string& name, const std::string& help, Command command) {
    return parent.add_subcommand(name, help)
        ->callback([this, command, whole = &parent == &app_ ? name : parent.get_name() + ' ' + name] {
          options_.name = whole;
          options_.command = command;
        });
  }

  void add_bench() {
    CLI::App* command =
        add(app_, "bench", "Time a model, or ops, on the GPU; one of each op by default", bench);
    json(on_gpu(specs(command, false)));
    auto* whole = command->add_option("--model", options_.model, model_help)
                      ->type_name("MODEL")
                      ->excludes("SPEC", "--size");
    const auto setting = [&](const std::string& flag, auto& value, const std::string& type,
                             const std::string& help) {
      command->add_option(flag, value, help)->type_name(type)->needs(whole);
    };
    command
        ->add_flag("--random-weights", options_.random_weights,
                   "Make them on the GPU, from config.json alone")
        ->needs(whole);
    setting("--engine", options_.engine, "NAME", "composed or megakernel; by default the faster");
    recipe(command, "Of the random weights")->needs("--random-weights");
    for (const char* flag : {"--group-size", "--head"}) command->get_option(flag)->needs("--format");
    command->add_option("--arch", options_.arch, "Run the code of this older target, from its PTX")
        ->needs("--random-weights");
    setting("--batch", options_.batch, "N", "Sequences, 1 by default; with --requests, the most at once");
    setting("--prompt", options_.prompt_tokens, "N", "Tokens of each prompt; 128 by default");
    setting("--generate", options_.generated_tokens, "N", "Steps to time; 128 by default");
    setting("--cache-dtype", options_.cache_dtype, "NAME", "bf16, the default, or e4m3");
    for (CLI::Option* option :
         drafts(command, "Also time a step that checks so many drafts of each sequence"))
      option->needs(whole);
    setting("--drafter", options_.random_drafter, "KIND",
            "Make them with random weights: mtp, eagle3 or dflash");
    command->get_option("--drafter")->needs("--random-weights")->excludes("--draft-model");
    for (const char* flag : {"--drafter", "--draft-model"}) command->get_option(flag)->needs("--drafts");
    command->add_flag("--score", options_.score, "Also time perplexity's work, on a prompt")->needs(whole);
    setting("--requests", options_.requests, "N", "Time a Scheduler, which gets so many at once");
    command->get_option("--requests")->excludes("--score");
    for (CLI::Option* option : scheduling(command)) option->needs("--requests");
  }

  std::vector<CLI::Option*> scheduling(CLI::App* command) {
    return {command->add_option("--cache-tokens", options_.cache_tokens, "By default what the memory allows")
                ->type_name("N"),
            command->add_option("--chunk", options_.chunk, "The most tokens in a step")->type_name("N"),
            command->add_flag("--batch-invariant", options_.batch_invariant,
                              "Give each request the same bits under any load"),
            command->add_flag("--no-prefix-reuse", options_.no_prefix_reuse, "Compute every prompt whole")};
  }

  void add_serve() {
    CLI::App* command = model(add(app_, "serve", "Serve a model over HTTP; needs the Python package", serve));
    const auto setting = [&](const std::string& flag, auto& value, const std::string& type,
                             const std::string& help) {
      return command->add_option(flag, value, help)->type_name(type);
    };
    setting("--host", options_.host, "HOST", "The address to listen on; 127.0.0.1 by default");
    setting("--port", options_.port, "N", "8000 by default, or 0 for any that is free");
    setting("--api-key", options_.api_key, "KEY",
            "The bearer token that /v1 requires; by default KJIT_API_KEY's");
    setting("--served-model-name", options_.served_name, "NAME",
            "What requests call the model; by default MODEL");
    setting("--batch", options_.batch, "N", "The most requests that run at once");
    setting("--max-queue", options_.max_queue, "N", "And the most that wait; 1024 by default");
    setting("--max-context", options_.max_context, "N",
            "Of a request; by default the model's limit, if that fits");
    setting("--cache-dtype", options_.cache_dtype, "NAME", "bf16, the default, or e4m3");
    setting("--gpu-memory-utilization", options_.gpu_memory_utilization, "SHARE",
            "Of the GPU's whole memory, for the weights and the cache; by default most of what is free");
    setting("--host-cache", options_.host_cache, "SIZE",
            "Of host memory for prefixes that the GPU evicts, such as 64G");
    setting("--revision", options_.revision, "NAME", "Of a hub name: a branch, a tag or a commit");
    setting("--chat-template", options_.chat_template, "FILE", "In Jinja, in place of the model's own");
    allow_special_tokens(command);
    command->add_flag("--report-cached-tokens", options_.report_cached_tokens,
                      "Tell requests with no cache_salt or user how much of their prompt was cached");
    scheduling(command);
    drafts(command);
    for (const auto& [theirs, ours] : vllm_flags) {
      const auto refuse = [advice = std::string{ours}](const std::string& /*value*/) { return advice; };
      command->add_option(std::string{theirs})->expected(0, 1)->default_str("x")->group("")->check(refuse);
    }
  }

  std::vector<CLI::Option*> drafts(
      CLI::App* command,
      const std::string& help =
          "Speculative decoding: guess up to so many tokens ahead; by default some if there is a drafter") {
    return {
        command->add_option("--drafts", options_.drafts, help)->type_name("N"),
        command
            ->add_option("--draft-model", options_.draft_model,
                         "A trained drafter or a smaller model, to make the guesses")
            ->type_name("MODEL"),
        command
            ->add_option("--draft-format", options_.draft_format,
                         "Of a trained drafter's matrices: bf16, fp8, int8 or int4")
            ->type_name("F"),
        command->add_flag("--always-draft", options_.always_draft, "Even if the guesses do not seem to pay")};
  }

  void allow_special_tokens(CLI::App* command) {
    command->add_flag("--allow-special-tokens", options_.allow_special_tokens,
                      "A message's text that spells a special token becomes that token");
  }

  void add_perplexity() {
    CLI::App* command =
        json(placed_model(add(app_, "perplexity", "Measure how well a model predicts a text", perplexity)));
    command->add_option("--text", options_.text, "In UTF-8; needs the Python package")
        ->type_name("FILE")
        ->required();
    command
        ->add_option("--against", options_.against,
                     "Also give the KL divergence from this model, and how often the top tokens agree")
        ->type_name("MODEL");
    command->add_option("--window", options_.window, "Tokens that share a context; 2048 by default")
        ->type_name("N");
  }

  void add_quantize() {
    CLI::App* command =
        json(placed_model(add(app_, "quantize", "Write a model's folder anew, with fewer bits", quantize)));
    command->get_option("--cpu")->description("Round to nearest, which needs no GPU");
    recipe(command, "By default int4");
    command->add_option("--out", options_.out, "The new folder")->type_name("DIR")->required();
    auto* calibration =
        command
            ->add_option("--calibration", options_.calibration,
                         "Text, or JSON lines of chats, for GPTQ on the GPU; needs the Python package")
            ->type_name("FILE");
    command
        ->add_option("--calibration-tokens", options_.calibration_tokens,
                     "The most to take; 278528 by default")
        ->type_name("N")
        ->needs(calibration);
  }

  CLI::Option* recipe(CLI::App* command, const std::string& help) {
    auto* format =
        command
            ->add_option("--format", options_.format,
                         help + ": int4, int6, int8, fp8, nvfp4, mxfp4, or an integer one and -2:4")
            ->type_name("F");
    command
        ->add_option("--group-size", options_.group_size,
                     "Inputs to a scale; by default the largest up to 128 that divides the layers")
        ->type_name("N");
    command->add_option("--head", options_.head, "The output head's format; by default it stays plain")
        ->type_name("F");
    return format;
  }

  void add_generate() {
    CLI::App* command =
        model(add(app_, "generate", "Continue a prompt with a language model; with none, chat", generate));
    auto* prompt =
        command->add_option("--prompt", options_.prompt, "Text, as a turn of chat; needs the Python package");
    command->add_option("--tokens", options_.tokens, "Token ids, which also gives ids back")
        ->type_name("ID,...")
        ->allow_extra_args(false)
        ->excludes(prompt);
    command->add_flag("--raw", options_.raw, "Leave out the chat template")->needs(prompt);
    command->add_option("--system", options_.system, "The system message")->excludes("--tokens", "--raw");
    allow_special_tokens(command);
    command
        ->add_option("--max-context", options_.max_context,
                     "In tokens; by default what the prompt needs, or 8192 for a chat")
        ->type_name("N");
    command
        ->add_option("--max-tokens,--max_tokens,--max-new-tokens,--max_new_tokens", options_.max_tokens,
                     "The most to generate; 256 by default")
        ->type_name("N");
    command->add_flag("--ignore-end,--ignore-eos,--ignore_eos", options_.ignore_end,
                      "Go on past the end of text");
    command->add_flag("--do-sample,--do_sample", options_.do_sample,
                      "Take the defaults of the next options from generation_config.json");
    const GenerateOptions usual;
    models::for_each_sampling_option(
        [&](const std::string& name, const char* help, const auto& /*member*/) {
          std::string dashed = name;
          std::ranges::replace(dashed, '_', '-');
          command
              ->add_option_function<double>(
                  "--" + dashed + (dashed != name ? ",--" + name : ""),
                  [this, name](double value) { options_.sampling[name] = value; }, help)
              ->type_name("X");
        },
        usual);
    command->add_option("--seed", options_.seed, "Of the draws")->type_name("N");
    drafts(command);
    command->add_option("--trace", options_.trace, "Save a Chrome trace of one more step of the megakernel")
        ->type_name("FILE")
        ->excludes("--cpu");
  }

  void add_corpus() {
    CLI::App& corpus =
        *app_.add_subcommand("corpus", "Hold a model to what it once generated")->require_subcommand(1);
    CLI::App* command =
        model(add(corpus, "build", "Record greedy tokens and top logits for 50 fixed prompts", corpus_build));
    command->add_option("--out", options_.out, "The corpus's file")->required();
    command
        ->add_flag("--transformers", options_.transformers,
                   "Record transformers' run in f32; needs the Python package")
        ->excludes("--engine");
    command->add_option("--steps", options_.steps, "Tokens for each prompt; 32 by default")->type_name("N");
    command->add_option("--bound", options_.bound, "The logit error to allow, in place of the measured one");

    command = model(
        add(corpus, "check", "Require the recorded tokens, and name the first that differs", corpus_check),
        "the one that built the corpus");
    command->add_option("CORPUS", options_.corpus, "The corpus's file")->required();
    auto* changed = command->add_flag("--changed-kernel", options_.changed_kernel,
                                      "Require logits within the bound, and let close calls differ");
    command->add_option("--bound", options_.bound, "In place of the stored one")->needs(changed);
  }

  CLI::App* placed_model(CLI::App* command) {
    command->add_option("MODEL", options_.model, model_help)->required();
    command->add_flag("--cpu", options_.cpu, "Run in f32 on the CPU")
        ->excludes(command->add_option("--device", options_.device, "Which GPU"));
    return command;
  }

  CLI::App* model(CLI::App* command, const std::string& usual_engine = "the faster") {
    placed_model(command)
        ->add_option("--engine", options_.engine, "composed or megakernel; by default " + usual_engine)
        ->type_name("NAME")
        ->excludes("--cpu");
    return command;
  }

  static void repeated(CLI::App* command, const std::string& flag, std::vector<std::string>& values,
                       const std::string& type, const std::string& help) {
    command->add_option(flag, values, help + "; may be repeated")->type_name(type)->allow_extra_args(false);
  }

  CLI::App* specs(CLI::App* command, bool required) {
    command->add_option("SPEC", options_.specs, "Specs")->required(required);
    return command;
  }

  CLI::App* programs(CLI::App* command) {
    repeated(command, "--set", options_.settings, "NAME=VALUE", "A member of a .cu file's Config");
    repeated(command, "--kernel", options_.kernels, "NAME",
             "One of its templates, such as 'sum<float, 256>'");
    repeated(command, "-I,--include", options_.include_dirs, "DIR", "A folder of its headers");
    return command;
  }

  CLI::App* arch(CLI::App* command) {
    command->add_option("--arch", options_.arch, "The target; by default the GPU's, or sm_90a with none");
    return gpu_model(command);
  }

  CLI::App* gpu_model(CLI::App* command) {
    command->add_option("--gpu-model", options_.gpu_model,
                        "Whose tuning to use, as `kjit doctor` names a GPU");
    return command;
  }

  CLI::App* json(CLI::App* command) {
    command->add_flag("--json", options_.json, "Print JSON");
    return command;
  }

  CLI::App* on_gpu(CLI::App* command) {
    repeated(command, "--size", options_.sizes, "NAME=N,...", "Per-call sizes, such as tokens=64");
    command->add_option("--device", options_.device, "Which GPU");
    return command;
  }

  CLI::App app_{"Compiles GPU kernels at run time.", "kjit"};
  Options options_;
};

}  // namespace

Status complain(std::string_view message, Status status) {
  std::fflush(stdout);
  fmt::print(stderr, "kjit: {}\n", message);
  return status;
}

void show(std::string_view text) {
  fmt::print("{}", text);
  flush_output();
}

void flush_output() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw Error{"the output could not be written"};
}

void need_python(std::string_view what, std::string_view extra) {
  fail<Unavailable>("{} needs the kjit command of the Python package: pip install '.[{}]'", what, extra);
}

std::variant<Options, Status> parse(std::vector<std::string> arguments) {
  std::variant<Options, Status> parsed = Grammar{}.parse(std::move(arguments));
  return std::fflush(stdout) == 0 && std::ferror(stdout) == 0
             ? parsed
             : complain("the output could not be written", failed);
}

Status run(const Options& options) {
  try {
    const Status status = options.command(options);
    flush_output();
    return status;
  } catch (const InvalidArgument& error) {
    return complain(error.what(), bad_input);
  } catch (const std::exception& error) {
    return complain(error.what(), failed);
  }
}

}  // namespace kjit::cli
