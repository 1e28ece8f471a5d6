// The commands of `kjit`. Each prints to stdout and throws on bad input.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <kjit/models/ranks.hpp>

#include "model/sampling_options.hpp"

namespace kjit::cli {

enum Status { success = 0, failed = 1, bad_input = 2 };

/// Throws if anything that was printed could not be written.
void flush_output();

/// Prints and flushes.
void show(std::string_view text);

/// Prints an error, and gives the status back.
Status complain(std::string_view message, Status status);

/// What the command line said. Each command reads the members that it has flags for.
struct Options {
  /// Under torchrun, only the first rank speaks.
  bool follows() const { return ranks && ranks->rank() != 0; }

  std::string name;  // of the command, such as "corpus build"
  Status (*command)(const Options&) = nullptr;

  std::vector<std::string> specs;
  std::vector<std::string> settings;
  std::vector<std::string> kernels;
  std::vector<std::string> include_dirs;
  std::string arch;
  bool json = false;
  std::vector<std::string> sizes;
  int device = 0;

  bool source = false;
  bool ptx = false;
  bool sass = false;
  std::vector<std::string> expect;

  std::string max_size;

  std::vector<std::string> archs;
  std::string out;
  std::vector<std::string> models;
  std::optional<std::string> blocks;
  std::string gpu_model;
  bool dry_run = false;

  // From the Python package's command, which has the tokenizer, transformers and torchrun.
  std::optional<Ranks> ranks;
  std::optional<std::vector<std::vector<int>>> sequences;  // of calibration, or a corpus's prompts
  std::optional<std::string> recorded;                     // a corpus, as JSON

  std::string model;
  bool cpu = false;
  bool gpu = false;
  std::optional<std::string> engine;

  std::optional<std::string> prompt;
  std::vector<std::string> tokens;
  std::optional<std::string> system;
  std::optional<std::string> max_context;
  bool raw = false;
  bool ignore_end = false;
  std::string max_tokens = "256";
  bool do_sample = false;
  models::SamplingOptions sampling;
  std::string seed = "0";
  std::optional<std::string> trace;
  std::optional<std::string> drafts;
  std::optional<std::string> draft_model;
  std::optional<std::string> draft_format;
  bool always_draft = false;
  std::optional<std::string> random_drafter;

  bool random_weights = false;
  std::optional<std::string> batch;
  std::string prompt_tokens = "128";
  std::string generated_tokens = "128";
  std::string cache_dtype = "bf16";
  bool score = false;
  std::optional<std::string> requests;

  std::optional<std::string> cache_tokens;
  std::optional<double> gpu_memory_utilization;
  std::optional<std::string> host_cache;
  std::optional<std::string> chunk;
  bool batch_invariant = false;
  bool no_prefix_reuse = false;

  std::string host = "127.0.0.1";
  std::string port = "8000";
  std::optional<std::string> api_key;
  std::optional<std::string> served_name;
  std::optional<std::string> revision;
  std::optional<std::string> chat_template;
  std::string max_queue = "1024";
  bool allow_special_tokens = false;
  bool report_cached_tokens = false;

  std::string text;
  std::optional<std::string> against;
  std::optional<std::string> window;

  std::optional<std::string> format;
  std::optional<std::string> group_size;
  std::optional<std::string> head;
  std::optional<std::string> calibration;
  std::string calibration_tokens = "278528";  // 128 windows, and those that are held out

  std::string corpus;
  std::string steps = "32";
  std::optional<double> bound;
  bool transformers = false;
  bool changed_kernel = false;
};

/// Of a command line without the program's name. A status if that is bad, or asks only for help.
std::variant<Options, Status> parse(std::vector<std::string> arguments);

/// Prints what the command throws.
Status run(const Options& options);

/// Throws Unavailable, for what only the Python package's command can do.
[[noreturn]] void need_python(std::string_view what, std::string_view extra = "text");

Status list(const Options& options);
Status compile(const Options& options);
Status inspect(const Options& options);
Status check(const Options& options);
Status bench(const Options& options);
Status report(const Options& options);
Status tune(const Options& options);
Status bundle(const Options& options);
Status doctor(const Options& options);

Status generate(const Options& options);
Status quantize(const Options& options);
Status bench_model(const Options& options);
Status corpus_build(const Options& options);
Status corpus_check(const Options& options);

Status cache_ls(const Options& options);
Status cache_verify(const Options& options);
Status cache_prune(const Options& options);
Status cache_path(const Options& options);

}  // namespace kjit::cli
