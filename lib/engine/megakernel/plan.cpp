#include "engine/megakernel/plan.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "jit/embedded.hpp"
#include "kernels_src/megakernel/packed_boxes.h"
#include "ops/definition.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::models {
namespace {

namespace mega = device::megakernel;

/// For a block. More keep memory busier but delay the exchanges, and those are what small layers wait for.
int most_bytes_in_flight(const ModelConfig& config, int blocks) {
  const std::int64_t layer_share = config.projection_bytes() / std::ssize(config.layers) / blocks;
  return (layer_share < 512 << 10 ? 64 : 80) << 10;
}

}  // namespace

int megakernel_width(int tokens) { return *std::ranges::lower_bound(megakernel_widths, tokens); }

MegakernelPlan::MegakernelPlan(const ModelConfig& config, Arch arch, const MegakernelShape& shape,
                               const Placement* placement) {
  if (arch != Arch::sm_90a) fail<Unavailable>("it needs sm_90a, and the target is {}", to_string(arch));
  list = PhaseList::of(config, shape, placement);

  constexpr int least_ring_bytes = 112 << 10;
  constexpr int small_parts = 3072;  // of the kernel's `Shared`
  const int words = static_cast<int>(list.words.size());
  const int others =
      round_up(list.scratch_bytes + 8 * (words + shape.width * (list.top_k - 1)) + small_parts, 128);
  shared_bytes = ops::shared_bytes_for_each(1, arch);
  ring_bytes = shared_bytes - others;
  if (ring_bytes < least_ring_bytes) {
    fail<Unavailable>(
        "the model's vectors and list of phases take {} bytes of shared memory, which leaves too little for "
        "weights",
        others);
  }

  program =
      jit::embedded_program("kjit/megakernel/decode.cuh",
                            Config{}
                                .set("blocks", shape.blocks)
                                .set("width", shape.width)
                                .set("shifts", shape.width > 1 || always_shifts(config))
                                .set("traced", shape.traced)
                                .set("ring_bytes", ring_bytes)
                                .set("many_bytes", most_bytes_in_flight(config, shape.blocks))
                                .set("scratch_bytes", list.scratch_bytes)
                                .set("list_words", words)
                                .set("top_k", list.top_k)
                                .set("maps", static_cast<int>(list.maps.size()) * mega::PackedBoxes::count)
                                .set("shared_bytes", shared_bytes));
  program.headers["kjit/megakernel/kinds.h"] = list.kinds;
  program.options.emplace_back("--fmad=false");  // or kernels of different widths might round differently
  label = fmt::format("the {}megakernel of {} blocks for {} of a model of {} layers of {}",
                      shape.traced ? "traced " : "", shape.blocks,
                      shape.width == 1 ? "a token" : fmt::format("{} tokens", shape.width),
                      config.layers.size(), config.hidden);
}

Module MegakernelPlan::compile(const Compiler& compiler) const {
  return state_of(compiler).compile(program, label);
}

}  // namespace kjit::models
