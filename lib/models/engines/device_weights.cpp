#include "models/engines/device_weights.hpp"

#include <cmath>

#include "jit/embedded.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/staging.hpp"

namespace kjit::models {

DeviceWeights::DeviceWeights(const Compiler& its_compiler, const ModelConfig& config)
    : compiler{its_compiler}, arena_{context_of(compiler, "a model")} {
  for (const Weight& weight : config.weights()) arena_.add(tensors_[weight], weight->dtype, weight->shape);
  arena_.allocate("the model's weights");
}

void DeviceWeights::read(const Checkpoint& checkpoint, const LoadProgress& progress) {
  const auto staging = Staging::of(context());
  const Stream& stream = arena_.stream;
  std::size_t total = 0;
  for (const auto& [weight, tensor] : tensors_) total += weight->bytes();
  std::size_t done = 0;
  for (const Weight& weight : checkpoint.config().weights()) {
    auto* place = static_cast<std::byte*>(tensors_.at(weight).data);
    const std::size_t size = size_of(weight->dtype);
    staging->upload(
        stream, weight->shape.elements(), size,
        [&](std::size_t first, std::size_t count, std::byte* chunk) {
          checkpoint.read(*weight, weight->dtype, first, {chunk, count * size});
        },
        [&](std::size_t first, std::size_t count, std::byte* chunk) {
          stream.copy(place + first * size, chunk, count * size);
        });
    if (progress) progress(done += weight->bytes(), total);
  }
  stream.synchronize();
}

void DeviceWeights::randomize(const ModelConfig& config) {
  const Kernel fill =
      compiler.compile(jit::embedded_program("kjit/models/random.cuh")).kernel("fill_at_random");
  unsigned seed = 0;
  for (const Weight& weight : config.weights()) {
    // A matrix keeps its input's size, and a vector is near one.
    const bool matrix = weight->shape.rank() > 1;
    const float spread = matrix ? std::sqrt(3.0F / static_cast<float>(weight->shape[1])) : 0.25F;
    fill.launch(arena_.stream, {.grid = 8 * context().device().multiprocessors, .block = 256},
                tensors_.at(weight).data, weight->shape.elements(), int{weight->dtype == DType::f32}, ++seed,
                matrix ? 0.0F : 1.0F, spread);
  }
  arena_.stream.synchronize();
}

}  // namespace kjit::models
