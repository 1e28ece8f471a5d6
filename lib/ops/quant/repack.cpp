#include "ops/quant/repack.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "jit/embedded.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::ops {

Program repack_program(const WeightFormat& format) {
  return jit::embedded_program("kjit/quant/repack.cuh",
                               Config{}
                                   .set("weight_type", static_cast<int>(type_of(format)))
                                   .set("sparse", format.sparsity != Sparsity::none));
}

std::optional<int> repack(const Compiler& compiler, const Stream& stream, const PackedShape& shape,
                          std::span<const device::StoredValues> parts, const int* order, void* words) {
  if (parts.size() > device::RepackParams::most_parts)
    fail<Error>("{} parts are too many to pack as one", parts.size());
  auto flawed = context_of(compiler, "packing").pool().allocate<int>(stream, 1);
  stream.fill(flawed.data(), std::byte{0xff}, sizeof(int));
  device::RepackParams params{
      {}, shape.row_order(), shape.inputs, order, static_cast<unsigned*>(words), flawed.data()};
  std::ranges::copy(parts, params.parts);
  compiler.compile(repack_program(shape.format))
      .kernel("repack")
      .launch(stream, {.grid = {shape.blocks(), shape.tiles()}, .block = device::group_threads}, params);
  const int part = flawed.to_host(stream)[0];
  return part < 0 ? std::nullopt : std::optional{part};
}

}  // namespace kjit::ops
