// Structs that Python fills by name, so that a wrong type can be blamed on one member.
#pragma once

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include <cstring>

#include "bindings.hpp"
#include "engine/model_state.hpp"
#include "model/sampling_options.hpp"

namespace kjit::python {

inline constexpr std::string_view a_count = "a count";

inline TokenMask mask_from(nb::object function) {
  return [held = share_with_threads(std::move(function))](std::optional<int> latest,
                                                          std::span<std::uint32_t> allowed) {
    const nb::gil_scoped_acquire gil;
    try {
      const nb::bytes bits{(*held)(latest)};
      if (bits.size() != allowed.size_bytes())
        fail("mask: expected {} bytes, got {}", allowed.size_bytes(), bits.size());
      std::memcpy(allowed.data(), bits.c_str(), bits.size());
    } catch (const nb::python_error& error) {
      fail<Error>("mask: {}", nb::repr(error.value()).c_str());
    }
  };
}

inline nb::list list_of(const std::vector<TokenLogProbs>& all) {
  nb::list scores;
  for (const auto& [log_prob, likeliest] : all) scores.append(nb::make_tuple(log_prob, likeliest));
  return scores;
}

template <class Struct>
class Fields : public nb::class_<Struct> {
 public:
  Fields(nb::module_& module, const char* name) : nb::class_<Struct>{module, name} {
    this->def(nb::init<>());
  }

  template <class T>
  Fields& add(const char* name, T Struct::*member, std::string_view expected) {
    return add(name, [=](Struct& self, nb::handle value) { self.*member = scalar_from<T>(value, expected); });
  }

  template <class Set>
  Fields& add(const char* name, const Set& set) {
    this->def_prop_rw(
        name, nullptr, [=](Struct& self, nb::handle value) { blaming(name, [&] { set(self, value); }); },
        nb::for_setter(nb::arg{}.none()));
    return *this;
  }

  /// Those of both a Decoder's options and a Scheduler's.
  Fields& add_loop_options() {
    add("max_context", &Struct::max_context, a_count);
    add("chunk", &Struct::chunk, a_count);
    add("max_blocks", &Struct::max_blocks, a_count);
    add("batch_invariant", &Struct::batch_invariant, "True or False");
    add("drafts", &Struct::drafts, a_count);
    add("draft_model", &Struct::draft_model, "a Model");
    add("draft_format", &Struct::draft_format, "a name");
    add("always_draft", &Struct::always_draft, "True or False");
    add("dtype", [](Struct& self, nb::handle name) {
      self.dtype = models::parse_cache_dtype(scalar_from<std::string>(name, "a name"));
    });
    return add("engine", [](Struct& self, nb::handle name) {
      self.engine = engine_named(scalar_from<std::optional<std::string>>(name, "a name"));
    });
  }

  /// Those of KJIT_SAMPLING_SETTINGS.
  Fields& add_sampling_settings() {
    const Struct usual;
    models::for_each_sampling_option(
        [&]<class T>(const char* name, const char* /*help*/, const T& /*member*/) {
          add(name, [name](Struct& self, nb::handle value) {
            models::apply_options({{name, scalar_from<T>(value, std::integral<T> ? a_count : "a number")}},
                                  self);
          });
        },
        usual);
    add("max_tokens", &Struct::max_tokens, a_count);
    add("min_tokens", &Struct::min_tokens, a_count);
    add("logit_bias", &Struct::logit_bias, "numbers by token id");
    add("seed", &Struct::seed, "an integer of 64 bits");
    add("end_tokens", &Struct::end_tokens, "token ids");
    add("log_probs", &Struct::log_probs, a_count);
    return add("mask", [](Struct& self, nb::handle mask) {
      if (!mask.is_none()) self.mask = mask_from(scalar_from<nb::callable>(mask, "a function"));
    });
  }
};

}  // namespace kjit::python
