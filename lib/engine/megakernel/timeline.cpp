#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "engine/megakernel/engine.hpp"

namespace kjit::models {
namespace {

using device::megakernel::Phase;
using device::megakernel::Span;

constexpr std::array<std::string_view, 11> phase_names{
    "", "embed", "mixer_in", "attend", "merge", "recur", "mixer_out", "mlp_in", "mlp_out", "head", "route"};

}  // namespace

std::string chrome_trace(std::span<const Span> spans, int blocks) {
  const auto start = std::ranges::min(spans.first(blocks), {}, &Span::begin).begin;
  std::string events;
  const auto add = [&](std::string_view name, int block, int layer, std::uint64_t begin, std::uint64_t end) {
    events += fmt::format(
        R"({}{{"name":"{}","ph":"X","pid":0,"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"layer":{}}}}})",
        events.empty() ? "" : ",\n", name, block, static_cast<double>(begin - start) / 1e3,
        static_cast<double>(end - begin) / 1e3, layer);
  };
  int layer = -1;
  for (; !spans.empty() && spans[0].phase != Phase::none; spans = spans.subspan(blocks)) {
    if (spans[0].phase == Phase::mixer_in || spans[0].phase == Phase::head) ++layer;
    for (int block = 0; block < blocks; ++block) {
      const Span& span = spans[block];
      add(phase_names.at(static_cast<std::size_t>(span.phase)), block, layer, span.begin, span.end);
      if (span.has_weights != 0) add("wait for weights", block, layer, span.begin, span.has_weights);
      if (span.has_inputs != 0)
        add("wait for inputs", block, layer, std::max(span.begin, span.has_weights), span.has_inputs);
    }
  }
  return fmt::format("{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{}\n]}}\n", events);
}

}  // namespace kjit::models
