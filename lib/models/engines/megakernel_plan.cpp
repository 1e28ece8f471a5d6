#include "models/engines/megakernel_plan.hpp"

#include "core/fail.hpp"
#include "jit/embedded.hpp"
#include "ops/definition.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::models {

namespace mega = device::megakernel;

MegakernelPlan::MegakernelPlan(const ModelConfig& config, Arch arch, int grid, Reach reach,
                               const Placement* placement)
    : blocks{grid} {
  if (arch != Arch::sm_90a) fail<Unavailable>("it needs sm_90a, and the target is {}", to_string(arch));
  list = PhaseList::of(config, reach, blocks, placement);
  if (blocks < list.least_blocks)
    fail<Unavailable>("it needs {} blocks for this model, and has {}", list.least_blocks, blocks);

  // No less than the kernel's `Shared` has beside its stages.
  const int words = static_cast<int>(list.words.size());
  const int others = mega::workers * mega::pass_rows * 4 + list.scratch_bytes + 8 * words + 512;
  stages = (ops::shared_bytes_for_each(1, arch) - others) / mega::stage_bytes;
  if (stages < mega::least_stages) {
    fail<Unavailable>(
        "the model's vectors and list of phases take {} bytes of shared memory, which leaves too little for "
        "weights",
        others);
  }
  shared_bytes = stages * mega::stage_bytes + others;

  program = jit::embedded_program("kjit/megakernel/decode.cuh", Config{}
                                                                    .set("blocks", blocks)
                                                                    .set("stages", stages)
                                                                    .set("scratch_bytes", list.scratch_bytes)
                                                                    .set("list_words", words)
                                                                    .set("shared_bytes", shared_bytes));
  program.headers["kjit/megakernel/kinds.h"] = list.kinds;
  label = fmt::format("the megakernel of {} blocks for a model of {} layers of {}", blocks,
                      config.layers.size(), config.hidden);
}

Module MegakernelPlan::compile(const Compiler& compiler) const {
  return state_of(compiler).compile(program, label);
}

}  // namespace kjit::models
