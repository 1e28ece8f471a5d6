#include "support/gpu.hpp"

#include "registry/parity.hpp"
#include "runtime/compiler_state.hpp"
#include "support/random_model.hpp"

namespace kjit::test {

Gpu::Gpu() {
  static const auto* const kept_between_tests = new Context{context};  // making one takes a second
  static_cast<void>(kept_between_tests);
}

DeviceTensor Gpu::output(DType dtype, const Dims& shape) const {
  auto memory = context.pool().allocate<std::byte>(stream, {shape.elements(), size_of(dtype)});
  stream.fill(memory.data(), std::byte{0xff}, memory.bytes());
  return {{memory.data(), dtype, context.device().ordinal, shape}, std::move(memory)};
}

DeviceTensor Gpu::upload(DType dtype, const Dims& shape, const std::vector<double>& values) const {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  for (std::size_t i = 0; i < values.size(); ++i)
    ops::write_element(dtype, values[i], &bytes[i * size_of(dtype)]);
  DeviceTensor tensor = output(dtype, shape);
  tensor.memory.upload(stream, bytes);
  return tensor;
}

DeviceTensor Gpu::random(DType dtype, const Dims& shape, ops::Operand::Generator generate) {
  return upload(dtype, shape,
                registry::generate({"", dtype, shape, std::move(generate)}, ++seed_, shape.elements()));
}

std::vector<double> Gpu::values_of(const DeviceTensor& tensor) const {
  const auto bytes = tensor.memory.to_host(stream);
  std::vector<double> values;
  for (std::size_t i = 0; i < bytes.size(); i += size_of(tensor.dtype)) {
    values.push_back(ops::read_element(tensor.dtype, &bytes[i]));
  }
  return values;
}

bool Gpu::same_bits(const DeviceTensor& a, const DeviceTensor& b) const {
  return a.memory.to_host(stream) == b.memory.to_host(stream);
}

void Gpu::use_code_for(Arch arch) { compiler = compiler_for_older(arch, context); }

void Gpu::check_parity(const std::vector<ops::Sample<Json>>& samples) const {
  std::vector<registry::AnySpec> specs;
  specs.reserve(samples.size());
  for (const auto& sample : samples) specs.emplace_back(sample.spec);
  const auto compiled = registry::compile_all(compiler, specs);
  std::vector<registry::Parity> parities(samples.size());
  parallel_for(samples.size(), [&](std::size_t i) {
    parities[i] = registry::check_parity(context, *compiled[i], samples[i].sizes);
  });
  for (std::size_t i = 0; i < samples.size(); ++i) {
    CHECK_MESSAGE(parities[i].passed(), specs[i].label(), " ", registry::to_string(samples[i].sizes), ": ",
                  parities[i].failure);
  }
}

Model GpuModels::load(std::string_view config) const {
  write_random_model(folder, config);
  return Model::load(compiler, folder.path());
}

}  // namespace kjit::test
