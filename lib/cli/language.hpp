// What the commands need for text, the model hub and HTTP. The Python package supplies it.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <kjit/serving/scheduler.hpp>

#include "core/files.hpp"

namespace kjit::cli {

/// A role, such as "user", and its text.
using Message = std::pair<std::string, std::string>;

struct ServerSettings {
  fs::path folder;
  std::string name;
  std::string host;
  int port;
  std::optional<std::string> api_key;
  int max_queue;
  int vocabulary = 0;
  std::vector<int> end_tokens{};
  bool allow_special_tokens;
  bool report_cached_tokens;
  bool split = false;               // among ranks, which must all end if one does
  std::function<Scheduler()> load;  // any thread may call it
};

class Language {
 public:
  virtual ~Language() = default;

  /// Under torchrun: this process's place among the others, and its GPU, counting from `first_device`.
  virtual std::optional<std::pair<Ranks, int>> join_ranks(std::optional<int> first_device) = 0;

  /// A hub name's folder, downloaded if need be. Without `whole` it may have only the config.
  virtual fs::path download(const std::string& name, bool whole) = 0;

  /// Loads the folder's tokenizer for the calls below, or says that it has none.
  virtual bool open_tokenizer(const fs::path& folder) = 0;

  /// False if the folder has a tokenizer too, and that numbers its tokens otherwise.
  virtual bool shares_tokens(const fs::path& folder) = 0;

  /// `as_prompt` adds the special tokens that go with a text.
  virtual std::vector<int> encode(const std::string& text, bool as_prompt) = 0;

  virtual bool has_chat_template() = 0;

  /// Up to where the assistant answers. Unless they are allowed, only the template writes special tokens.
  virtual std::vector<int> encode_chat(const std::vector<Message>& messages, bool allow_special_tokens) = 0;

  /// The next line of the standard input that is not blank.
  virtual std::optional<std::string> read_turn() = 0;

  /// The special tokens that come before a text.
  virtual std::vector<int> start_tokens() = 0;

  // A file's tokens, some at a time, and then none.
  virtual void open_text(const fs::path& file) = 0;
  virtual std::vector<int> read_tokens() = 0;

  /// Up to `most` tokens of a text or of JSON lines of chats, in sequences of up to `window`.
  virtual std::vector<std::vector<int>> read_samples(const fs::path& file, int window, int most) = 0;

  virtual std::optional<int> end_token() = 0;

  /// The text that the next token completes. With no token, what is left.
  virtual std::string decode(std::optional<int> token) = 0;

  /// A corpus of these prompts, as JSON, from transformers.
  virtual std::string record(const fs::path& folder, const std::vector<std::vector<int>>& prompts,
                             int most_generated, const std::vector<int>& end_tokens,
                             std::optional<int> device) = 0;

  /// Until a signal ends it.
  virtual void serve(const ServerSettings& settings) = 0;
};

}  // namespace kjit::cli
