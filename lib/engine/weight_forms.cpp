#include "engine/weight_forms.hpp"

#include "core/text.hpp"
#include "jit/embedded.hpp"
#include "kernels_src/quant/layout.h"
#include "ops/quant/repack.hpp"

namespace kjit::models {
namespace {

using device::Bf12;

constexpr int least_packed_rows = 1536;
constexpr std::int64_t least_screened = 1 << 23;  // weights of a head, which pay for one more exchange

std::optional<bool> choice_in(const char* variable) {
  return environment(variable) ? std::optional{environment_flag(variable)} : std::nullopt;
}

bool fits_bf12(const Source& matrix, const Projection& step) {
  return !matrix.packing && matrix.dtype == DType::bf16 && matrix.shape[1] % Bf12::inputs == 0 &&
         matrix.rows() % (step.applies_gate() ? 2 * Bf12::rows : Bf12::rows) == 0;
}

/// A block of the megakernel takes whole strips, so fewer rows would leave many blocks idle.
bool pays_as_bf12(const Source& matrix, const ModelConfig& config, Arch arch) {
  return arch == Arch::sm_90a && !config.ranks && matrix.rows() >= least_packed_rows;
}

/// Of the first unit of a strip in the middle.
bool overflows(const Checkpoint& checkpoint, const Source& matrix) {
  const std::int64_t inputs = matrix.shape[1];
  std::vector<std::uint16_t> strip(Bf12::rows * inputs);
  checkpoint.read(matrix, DType::bf16, matrix.shape[0] / 2 / Bf12::rows * strip.size(),
                  std::as_writable_bytes(std::span{strip}));
  std::array<int, std::size_t{Bf12::rows} * Bf12::inputs> exponents{};
  for (int i = 0; i < Bf12::rows * Bf12::inputs; ++i)
    exponents.at(i) = strip[i / Bf12::inputs * inputs + i % Bf12::inputs] >> 8 & 0x7f;
  const int base = std::ranges::max(exponents) - 7;
  return std::ranges::count_if(exponents, [&](int own) { return own < base; }) > Bf12::most_exceptions;
}

Weight screen_for(const Weight& head) {
  Source screen = *head;
  screen.origin = head;
  screen.packing = {.format = {.bits = 8, .group_size = 0}, .on_load = true};
  return std::make_shared<Source>(std::move(screen));
}

}  // namespace

WeightForms WeightForms::from_environment() { return {choice_in("KJIT_BF12"), choice_in("KJIT_EXACT_HEAD")}; }

WeightForms WeightForms::suited_to(const Checkpoint& checkpoint, Arch arch) const {
  if (bf12) return *this;
  std::vector<Weight> packed = applied_to(checkpoint.config(), arch).matrices();
  std::erase_if(packed, [](const Weight& matrix) { return !matrix->bf12; });
  int samples = 0;
  int overflowing = 0;
  for (std::size_t i = 0; i < packed.size(); i += packed.size() / 64 * 2 + 1, ++samples)
    overflowing += overflows(checkpoint, *packed[i]) ? 1 : 0;
  return 5 * overflowing > samples ? WeightForms{false, exact_head} : *this;
}

ModelConfig WeightForms::applied_to(ModelConfig config, Arch arch) const {
  const auto take_bf12 = [&](Projection& step) {
    for (Weight& slab : step.slabs) {
      if (!fits_bf12(*slab, step) || !bf12.value_or(pays_as_bf12(*slab, config, arch))) continue;
      Source own = *slab;
      own.bf12 = true;
      slab = std::make_shared<Source>(std::move(own));
    }
  };
  for (Layer& layer : config.layers) {
    for (Step& step : layer) for_each_projection(step, take_bf12);
  }
  const Source& head = *config.head.weight;
  const bool has_megakernel = !config.ranks && config.ops_of<Mla>().empty();
  if (has_megakernel && !head.packing && head.shape[1] % device::block_inputs == 0 &&
      exact_head.value_or(head.shape.elements() >= least_screened))
    config.head.screen = screen_for(config.head.weight);
  return config;
}

std::vector<Program> programs_for_forms(const ModelConfig& config) {
  std::vector<Program> programs;
  if (const Weight& screen = config.head.screen)
    programs = {round_program(), ops::repack_program(screen->packing->format)};
  if (std::ranges::any_of(config.matrices(), &Source::bf12)) programs.push_back(bf12_program());
  return programs;
}

Program bf12_program() { return jit::embedded_program("kjit/models/pack_bf12.cuh"); }
Program round_program() { return jit::embedded_program("kjit/models/round.cuh"); }

}  // namespace kjit::models
