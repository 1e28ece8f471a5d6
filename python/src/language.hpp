#pragma once

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>

#include "bindings.hpp"
#include "cli/language.hpp"

namespace kjit::python {

/// Hands the command's calls to a kjit._language.Language. They come without the GIL.
class PythonLanguage final : public cli::Language {
 public:
  explicit PythonLanguage(nb::handle language) : language_{language} {}

  std::optional<std::pair<Ranks, int>> join_ranks(std::optional<int> first_device) override {
    return call<std::optional<std::pair<Ranks, int>>>("join_ranks", first_device);
  }
  fs::path download(const std::string& name, bool whole) override {
    return call<fs::path>("download", name, whole);
  }
  bool open_tokenizer(const fs::path& folder) override { return call<bool>("open_tokenizer", folder); }
  bool shares_tokens(const fs::path& folder) override { return call<bool>("shares_tokens", folder); }
  std::vector<int> encode(const std::string& text, bool as_prompt) override {
    return call<std::vector<int>>("encode", text, as_prompt);
  }
  bool has_chat_template() override { return call<bool>("has_chat_template"); }
  std::vector<int> encode_chat(const std::vector<cli::Message>& messages,
                               bool allow_special_tokens) override {
    return call<std::vector<int>>("encode_chat", messages, allow_special_tokens);
  }
  std::optional<std::string> read_turn() override { return call<std::optional<std::string>>("read_turn"); }
  std::vector<int> start_tokens() override { return call<std::vector<int>>("start_tokens"); }
  void open_text(const fs::path& file) override { call<void>("open_text", file); }
  std::vector<int> read_tokens() override { return call<std::vector<int>>("read_tokens"); }
  std::vector<std::vector<int>> read_samples(const fs::path& file, int window, int most) override {
    return call<std::vector<std::vector<int>>>("read_samples", file, window, most);
  }
  std::optional<int> end_token() override { return call<std::optional<int>>("end_token"); }
  std::string decode(std::optional<int> token) override { return call<std::string>("decode", token); }
  std::string record(const fs::path& folder, const std::vector<std::vector<int>>& prompts, int most_generated,
                     const std::vector<int>& end_tokens, std::optional<int> device) override {
    return call<std::string>("record", folder, prompts, most_generated, end_tokens, device);
  }
  void serve(const cli::ServerSettings& settings) override { call<void>("serve", settings); }

 private:
  template <class Result>
  Result call(const char* method, const auto&... arguments) const {
    const nb::gil_scoped_acquire held;
    try {
      const nb::object result = language_.attr(method)(arguments...);
      if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
    } catch (const nb::python_error& error) {
      const std::string message = nb::str(error.value()).c_str();
      if (error.matches(PyExc_ValueError) || error.matches(PyExc_OSError)) fail("{}", message);
      fail<Error>("{}", message);
    } catch (const nb::cast_error&) {
      fail("{}: the text is not valid UTF-8", method);
    }
  }

  nb::handle language_;
};

}  // namespace kjit::python
