#include "registry/plain_snippets.hpp"

#include "core/math.hpp"
#include "jit/embedded.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::registry {

ops::RunSnippet plain_runner(const Compiler& compiler, Config config, const ops::InputBinder& binder,
                             NamedInputs inputs, const Stream& stream) {
  const Context context = context_of(compiler, "a check");
  std::erase_if(inputs, [&](const auto& input) { return !binder.takes(input.name); });
  return [=, tensors = binder.bind(inputs, context.device().ordinal, {}), config = std::move(config)](
             std::string_view snippet, std::span<const double> arguments, int each) {
    constexpr int threads = 128;
    const auto count = static_cast<int>(arguments.size() / each);
    if (count == 0) return std::vector<double>{};
    Program program = jit::embedded_program("kjit/probes/snippet.cuh", config);
    program.kernels = {fmt::format("run_snippet<Config::{}>", snippet)};
    auto given = context.pool().allocate<double>(stream, {arguments.size()});
    auto results = context.pool().allocate<float>(stream, {count});
    given.upload(stream, arguments);
    compiler.compile(program)
        .kernel(program.kernels[0])
        .launch(stream, {.grid = ceil_div(count, threads), .block = threads}, tensors, given.data(), each,
                count, results.data());
    const std::vector<float> values = results.to_host(stream);
    return std::vector<double>{values.begin(), values.end()};
  };
}

}  // namespace kjit::registry
