#include "grammar.hpp"

#include <dlfcn.h>
#include <nanobind/stl/filesystem.h>

#include <algorithm>
#include <array>

#include "bindings.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"

namespace kjit::python {

// As llguidance.h declares them.

struct TokenizerInit {
  std::size_t struct_size = sizeof(TokenizerInit);
  std::uint32_t vocab_size;
  std::uint32_t tok_eos;
  const std::uint32_t* token_lens;
  const char* token_bytes;
  const char* tokenizer_json = nullptr;
  bool tokenize_assumes_string = false;
  void* tokenize_fn = nullptr;
  bool use_approximate_greedy_tokenize_fn = true;  // so no tokens are forced, and no tokenizer is called
  const void* tokenize_user_data = nullptr;
  const char* const* slices;
  const std::uint32_t* tok_eos_extra;
  std::uint32_t tok_eos_extra_count;
};

struct ConstraintInit {
  const void* tokenizer;
  std::uint32_t log_buffer_level;
  std::uint32_t log_stderr_level;
  bool ff_tokens_ok;
  bool backtrack_ok;
  std::size_t max_items_in_row;
  std::uint64_t initial_lexer_fuel;
  std::uint64_t step_lexer_fuel;
  std::size_t step_max_items;
  std::size_t max_lexer_states;
  std::size_t max_grammar_size;
  bool precompute_large_lexemes;
  bool verbose_errors;
  std::array<std::uint64_t, 32> later_members;
};

/// The library's functions, and its view of one vocabulary.
struct Llguidance : std::enable_shared_from_this<Llguidance> {
  /// A special token's bytes start with 0xff. A slice is a regex, whose tokens a mask can allow all at once.
  Llguidance(const fs::path& file, const std::vector<nb::bytes>& tokens,
             const std::vector<std::uint32_t>& ends, const std::vector<std::string>& slices)
      : library{::dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)}, words{(tokens.size() + 31) / 32} {
    std::vector<std::uint32_t> lengths;
    std::string bytes;
    for (const nb::bytes& token : tokens) bytes.append(token.c_str(), lengths.emplace_back(token.size()));
    std::vector<const char*> patterns(slices.size() + 1);
    std::ranges::transform(slices, patterns.begin(), [](const std::string& slice) { return slice.c_str(); });
    const TokenizerInit init{.vocab_size = static_cast<std::uint32_t>(tokens.size()),
                             .tok_eos = ends.at(0),
                             .token_lens = lengths.data(),
                             .token_bytes = bytes.data(),
                             .slices = patterns.data(),
                             .tok_eos_extra = ends.data() + 1,
                             .tok_eos_extra_count = static_cast<std::uint32_t>(ends.size() - 1)};
    std::array<char, 512> error{};
    tokenizer.reset(without_gil([&] { return new_tokenizer(&init, error.data(), error.size()); }));
    if (!tokenizer) fail("{}", error.data());
  }

  /// The limits are on the work of one mask, for which every request waits.
  Matcher compile(const std::string& grammar, std::size_t headroom) const {
    ConstraintInit init{};
    set_defaults(&init, tokenizer.get());
    init.log_stderr_level = 0;
    init.max_items_in_row = 5'000 * headroom;
    init.step_max_items = 50'000 * headroom;
    init.step_lexer_fuel = 200'000 * headroom;
    init.max_lexer_states = 10'000 * headroom;
    init.verbose_errors = false;
    Matcher matcher{shared_from_this(), new_matcher(&init, "llguidance", grammar.c_str())};
    std::vector<std::uint32_t> first(words);
    matcher({}, first);
    return matcher;
  }

  template <class Function>
  Function* find(const char* name) const {
    void* found = library != nullptr ? ::dlsym(library, name) : nullptr;
    if (found == nullptr) fail<Unavailable>("this llguidance has no {}; kjit is tested with 1.9", name);
    return reinterpret_cast<Function*>(found);
  }

  void* const library;
  const std::size_t words;
#define KJIT_FUNCTION(name, symbol, ...) \
  std::add_pointer_t<__VA_ARGS__> const name = find<__VA_ARGS__>(symbol)
  KJIT_FUNCTION(new_tokenizer, "llg_new_tokenizer_v2", void*(const TokenizerInit*, char*, std::size_t));
  KJIT_FUNCTION(set_defaults, "llg_constraint_init_set_defaults", void(ConstraintInit*, const void*));
  KJIT_FUNCTION(new_matcher, "llg_new_matcher", void*(const ConstraintInit*, const char*, const char*));
  KJIT_FUNCTION(clone, "llg_clone_matcher", void*(const void*));
  KJIT_FUNCTION(free_matcher, "llg_free_matcher", void(void*));
  KJIT_FUNCTION(consume, "llg_matcher_consume_token", std::int32_t(void*, std::uint32_t));
  KJIT_FUNCTION(compute_mask, "llg_matcher_compute_mask_into",
                std::int32_t(void*, std::uint32_t*, std::size_t));
  KJIT_FUNCTION(error_of, "llg_matcher_get_error", const char*(void*));
#undef KJIT_FUNCTION
  std::unique_ptr<void, void (*)(void*)> tokenizer{nullptr, find<void(void*)>("llg_free_tokenizer")};
};

Matcher::Matcher(std::shared_ptr<const Llguidance> library, void* handle)
    : library_{std::move(library)}, handle_{handle, library_->free_matcher} {}

Matcher::Matcher(const Matcher& other)
    : Matcher{other.library_, other.library_->clone(other.handle_.get())} {}

std::size_t Matcher::words() const { return library_->words; }

void Matcher::operator()(std::optional<int> latest, std::span<std::uint32_t> allowed) const {
  if ((!latest || library_->consume(handle_.get(), *latest) == 0) &&
      library_->compute_mask(handle_.get(), allowed.data(), allowed.size_bytes()) == 0)
    return;
  const char* error = library_->error_of(handle_.get());
  fail("{}", error != nullptr ? error : "llguidance failed");
}

void bind_grammar(nb::module_& module) {
  // C++ owns it, so that the scheduler's thread needs no GIL to let go of it.
  nb::class_<Llguidance>(module, "Llguidance")
      .def_static("make",
                  [](const fs::path& file, const std::vector<nb::bytes>& tokens,
                     const std::vector<std::uint32_t>& ends, const std::vector<std::string>& slices) {
                    return std::make_shared<Llguidance>(file, tokens, ends, slices);
                  })
      .def("compile", &Llguidance::compile, WithoutGil{});
  nb::class_<Matcher>(module, "Matcher")
      .def(
          "copy", [](const Matcher& self) { return self; }, WithoutGil{})
      .def(
          "allowed",
          [](const Matcher& self, std::optional<int> latest) {
            std::vector<std::uint32_t> words(self.words());
            self(latest, words);
            return nb::bytes{words.data(), words.size() * sizeof(words[0])};
          },
          nb::arg{}.none());
}

}  // namespace kjit::python
