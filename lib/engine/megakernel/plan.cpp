#include "engine/megakernel/plan.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "jit/embedded.hpp"
#include "kernels_src/megakernel/packed_boxes.h"
#include "runtime/compiler_state.hpp"

namespace kjit::models {

namespace mega = device::megakernel;

int megakernel_width(int tokens) { return *std::ranges::lower_bound(megakernel_widths, tokens); }

MegakernelPlan::MegakernelPlan(const ModelConfig& config, Arch arch, const MegakernelShape& shape,
                               const Placement* placement) {
  const BlockRoom room{config, arch, shape.blocks};
  list = PhaseList::of(config, room, shape, placement);

  constexpr int small_parts = 3072;  // of the kernel's `Shared`
  const int words = static_cast<int>(list.words.size());
  const int others =
      round_up(list.scratch_bytes + 8 * (words + shape.width * (list.top_k - 1)) + small_parts, 128);
  shared_bytes = room.shared_bytes();
  ring_bytes = shared_bytes - others;
  if (ring_bytes < room.least_ring_bytes()) {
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
                                .set("many_bytes", room.most_bytes_in_flight())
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
