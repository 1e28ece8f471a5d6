// What the commands need for text and for the model hub. The Python package supplies it.
#pragma once

#include <optional>
#include <vector>

#include "core/files.hpp"

namespace kjit::cli {

class Language {
 public:
  virtual ~Language() = default;

  /// A hub name's folder, downloaded if need be.
  virtual fs::path download(const std::string& name) = 0;

  /// Loads the folder's tokenizer for the calls below, or says that it has none.
  virtual bool open_tokenizer(const fs::path& folder) = 0;

  /// `as_prompt` adds the special tokens that start a text; `chat` uses the chat template, if there is one.
  virtual std::vector<int> encode(const std::string& text, bool as_prompt, bool chat) = 0;

  virtual std::optional<int> end_token() = 0;

  /// The text that the next token completes. With no token, what is left.
  virtual std::string decode(std::optional<int> token) = 0;

  /// A corpus of these prompts, as JSON, from transformers.
  virtual std::string record(const fs::path& folder, const std::vector<std::vector<int>>& prompts,
                             int most_generated, const std::vector<int>& end_tokens,
                             std::optional<int> device) = 0;
};

}  // namespace kjit::cli
