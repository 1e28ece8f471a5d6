#pragma once

#include <optional>
#include <string>

#include "jit/embedded.hpp"
#include "ops/definition.hpp"

namespace kjit::ops {

/// Gives a spec's numbers and flags to its kernel under their own names, and its `dtype` as `Element`.
struct ConfigWriter {
  template <class T>
  void operator()(std::string_view name, const T& field, std::string_view meaning) const {
    if constexpr (std::same_as<T, double>) {
      config.set(name, static_cast<float>(field));
    } else if constexpr (std::same_as<T, DType>) {
      if (name == "dtype") config.set("Element", field);
    } else if constexpr (std::integral<T>) {
      config.set(name, field);
    } else if constexpr (requires { field.has_value(); }) {
      if (field) (*this)(name, *field, meaning);
    }
  }

  Config& config;
};

/// A file of kernels_src, specialised by the planned spec, its tuning, and what was `derived` from them. An
/// op whose cubin serves many specs makes its own Config instead.
template <class Spec>
Program program_of(const Spec& spec, const std::string& file, Config derived = {}) {
  const ConfigWriter writer{derived};
  Definition<Spec>::fields(spec, writer);
  Definition<Spec>::tuning_fields(spec.tuning, writer);
  return jit::embedded_program("kjit/" + file, std::move(derived));
}

}  // namespace kjit::ops
