#include "models/device_model.hpp"

#include <atomic>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "runtime/staging.hpp"

namespace kjit::models {

DeviceModel::DeviceModel(const Context& gpu, const Checkpoint& checkpoint, int context_tokens)
    : config{checkpoint.config()}, max_context{context_tokens}, context{gpu} {
  const auto staging = Staging::of(context);
  weights = load_weights(checkpoint.sources(), [&](const Source& source) {
    const TensorView weight = allocate(source.dtype, source.shape);
    const std::size_t size = size_of(source.dtype);
    staging->upload(
        stream, source.shape.elements(), size,
        [&](std::size_t first, std::size_t count, std::byte* chunk) {
          checkpoint.read(source, source.dtype, first, {chunk, count * size});
        },
        [&](std::size_t first, std::size_t count, std::byte* chunk) {
          stream.copy(static_cast<std::byte*>(weight.data) + first * size, chunk, count * size);
        });
    return weight;
  });
  if (config.tied) weights.head = weights.embedding;

  for (const Mixer mixer : config.layers) {
    Memory& memory = memories.emplace_back();
    if (mixer == Mixer::attention) {
      memory.keys =
          allocate(DType::bf16, {1, config.attention.kv_heads, max_context, config.attention.head_dim});
      memory.values = allocate(DType::bf16, memory.keys.shape);
    } else {
      memory.recent = allocate(DType::bf16, {config.delta.conv_width - 1, config.delta.channels()});
      memory.state =
          allocate(DType::f32, {config.delta.value_heads, config.delta.key_dim, config.delta.value_dim});
    }
  }
  counters = allocate(DType::i32, {2});
  token = allocate(DType::i32, {1});
  logits = allocate(DType::f32, {1, padded_rows(config.vocabulary)});
  gave_up = allocate(DType::i32, {1});
  spoilt[0] = 0;
  reset();
}

TensorView DeviceModel::allocate(DType dtype, const Dims& shape) {
  auto& buffer =
      buffers_.emplace_back(context.pool().allocate<std::byte>(stream, {shape.elements(), size_of(dtype)}));
  return {buffer.data(), dtype, context.device().ordinal, shape};
}

DeviceModel::MemoryReturn::~MemoryReturn() {
  try {
    model.stream.synchronize();
    model.context.pool().trim();
  } catch (const std::exception& error) {
    log::debug("a model's memory stays in the pool: {}", error.what());
  }
}

void DeviceModel::fail_without_token() {
  without_token_ = true;
  fail<Error>("{}", no_token_message);
}

void DeviceModel::require_sound() const {
  if (without_token_) fail<Error>("the context was lost when no token was possible: reset the decoder");
  if (std::atomic_ref{spoilt[0]}.load() == 0) return;
  fail<Error>(
      "a block of the megakernel waited too long for another, so the context is lost: reset the decoder");
}

void DeviceModel::reset() {
  without_token_ = false;
  if (std::atomic_ref{spoilt[0]}.load() != 0) {
    stream.synchronize();
    spoilt[0] = 0;
  }
  stream.fill(gave_up.data, std::byte{0}, sizeof(int));
  static constexpr std::array start{0, 1};
  stream.copy(counters.data, start.data(), sizeof start);
  for (const Memory& memory : memories) {
    for (const TensorView& view : {memory.recent, memory.state}) {
      if (view) stream.fill(view.data, std::byte{0}, view.shape.elements() * size_of(view.dtype));
    }
  }
}

}  // namespace kjit::models
