#include "ops/matrix/epilogue.hpp"

namespace kjit::ops {

Config& Epilogue::add_to(Config& config, std::string_view name) const {
  jit::SnippetFunction{.name = name,
                       .field = "epilogue",
                       .result = "float",
                       .parameters = fmt::format("{}, int row, int column, int{}",
                                                 gate.empty() ? "float value, float" : "float gate, float up",
                                                 of_experts ? " expert" : ""),
                       .snippet = snippet.empty() ? "value" : snippet,
                       .inputs = inputs,
                       .before = gate.empty() ? "" : fmt::format("[[maybe_unused]] float value = {};", gate)}
      .add_to(config);
  return config;
}

}  // namespace kjit::ops
