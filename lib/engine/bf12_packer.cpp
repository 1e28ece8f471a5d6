#include "engine/bf12_packer.hpp"

#include "core/math.hpp"
#include "engine/weight_forms.hpp"

namespace kjit::models {
namespace {

using device::Bf12;

constexpr int block_units = 8;

void launch_over(const Kernel& kernel, const Stream& stream, void* plain, const TensorView& units,
                 const auto&... more) {
  // The headers' padding is less than a unit.
  const auto across = static_cast<int>(4 * units.shape[1] / (Bf12::bytes + Bf12::header_bytes));
  const std::int64_t count = units.shape[0] * across;
  kernel.launch(stream, {.grid = ceil_div(count, block_units), .block = 32 * block_units}, plain, across,
                count, units.data, more...);
}

}  // namespace

Bf12Packer::Bf12Packer(const Compiler& compiler, const Arena& arena, std::span<const Weight> weights)
    : arena_{arena} {
  std::int64_t largest = 0;
  for (const Weight& weight : weights)
    largest = std::max(largest, weight->bf12 ? weight->shape.elements() : 0);
  if (largest == 0) return;
  module_ = compiler.compile(bf12_program());
  counter_ = arena.buffer(sizeof(unsigned), "a counter");
  for (Buffer<std::byte>& each : plain_) each = arena.buffer(2 * largest, "a matrix to pack");
  overflowed_ = {arena.context, 1};
}

void Bf12Packer::unpack(const TensorView& units) {
  launch_over(module_->kernel("unpack_bf12"), arena_.stream, plain(), units);
}

void Bf12Packer::launch(const Job& job, std::byte* overflow) {
  arena_.stream.fill(counter_.data(), std::byte{0}, counter_.bytes());
  launch_over(module_->kernel("pack_bf12"), arena_.stream, job.plain, job.units, overflow, counter_.data());
}

void Bf12Packer::pack(const TensorView& units, Buffer<std::byte>& overflow) {
  finish();
  launch(unfinished_.emplace(Job{plain(), units, &overflow}), nullptr);
  arena_.stream.copy(overflowed_.data(), counter_.data(), counter_.bytes());
  counted_.record(arena_.stream);
  turn_ ^= 1;
}

void Bf12Packer::finish() {
  if (!unfinished_) return;
  counted_.synchronize();
  const Job job = *std::exchange(unfinished_, {});
  *job.overflow =
      arena_.buffer(std::int64_t{overflowed_[0]} * Bf12::overflow_bytes, "a matrix's rare weights");
  if (overflowed_[0] > 0) launch(job, job.overflow->data());
}

}  // namespace kjit::models
