#include "support/thread_ranks.hpp"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/fail.hpp"
#include "ops/element.hpp"
#include "ops/problem.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

class Meeting {
 public:
  explicit Meeting(int count) : count_{count} {}

  std::vector<double> add(const std::vector<double>& own) {
    std::unique_lock lock{mutex_};
    if (arrived_++ == 0) sums_.assign(own.size(), 0);
    if (own.size() != sums_.size()) fail<Error>("the ranks' sums differ in size");
    std::ranges::transform(sums_, own, sums_.begin(), std::plus{});
    const int round = round_;
    if (arrived_ == count_) {
      result_ = sums_;
      arrived_ = 0;
      ++round_;
      changed_.notify_all();
    }
    changed_.wait(lock, [&] { return round_ != round || broken_; });
    if (round_ == round) fail<Error>("a rank has left");
    return result_;
  }

  void leave() {
    const std::scoped_lock lock{mutex_};
    broken_ = true;
    changed_.notify_all();
  }

 private:
  const int count_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<double> sums_;
  std::vector<double> result_;
  int arrived_ = 0;
  int round_ = 0;
  bool broken_ = false;
};

void sum_at(Meeting& meeting, const TensorView& values, const Stream* stream) {
  const std::size_t size = size_of(values.dtype);
  std::vector<double> numbers(values.shape.elements());
  std::vector<std::byte> staged(numbers.size() * size);
  std::byte* bytes = stream != nullptr ? staged.data() : static_cast<std::byte*>(values.data);
  if (stream != nullptr) {
    stream->copy(bytes, values.data, staged.size());
    stream->synchronize();
  }
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = ops::read_element(values.dtype, &bytes[i * size]);
  numbers = meeting.add(numbers);
  for (std::size_t i = 0; i < numbers.size(); ++i)
    ops::write_element(values.dtype, ops::round_to(values.dtype, numbers[i]), &bytes[i * size]);
  if (stream != nullptr) stream->copy(values.data, bytes, staged.size());
}

}  // namespace

std::vector<std::string> on_threads(int count, const std::function<void(int, const Ranks::Sum&)>& body) {
  Meeting meeting{count};
  std::vector<std::string> errors(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        body(rank, [&](const TensorView& values, const Stream* stream) { sum_at(meeting, values, stream); });
      } catch (const std::exception& error) {
        errors[rank] = error.what();
      }
      meeting.leave();
    });
  }
  threads.clear();
  return errors;
}

std::vector<std::string> on_ranks(int count, const std::function<void(const Ranks&)>& body) {
  return on_threads(count, [&](int rank, const Ranks::Sum& sum) { body(Ranks{rank, count, sum}); });
}

std::vector<std::string> divisible_configs() {
  std::vector<std::string> configs{
      R"("model_type": "llama", "num_key_value_heads": 2, "attention_bias": true, "mlp_bias": true)",
      R"("model_type": "qwen3_5", "num_key_value_heads": 1, "head_dim": 32, "full_attention_interval": 2,
         "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
         "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4, "tie_word_embeddings": true)",
      R"("model_type": "gemma3_text", "head_dim": 32, "sliding_window": 9, "sliding_window_pattern": 2,
         "final_logit_softcapping": 5)",
      R"("model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 128,
         "qk_nope_head_dim": 32, "v_head_dim": 32, "first_k_dense_replace": 1, "n_routed_experts": 4,
         "num_experts_per_tok": 4, "n_group": 2, "topk_group": 2, "moe_intermediate_size": 128)",
      R"("model_type": "gemma4_text", "num_key_value_heads": 2, "global_head_dim": 128, "use_double_wide_mlp": true,
         "layer_types": ["full_attention", "full_attention"], "num_kv_shared_layers": 1,
         "vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 8)",
      R"("model_type": "nemotron_h", "num_key_value_heads": 2, "hybrid_override_pattern": "M-", "mamba_num_heads": 8,
         "n_groups": 4, "mamba_head_dim": 32, "ssm_state_size": 16)",
      R"("model_type": "gpt_oss", "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 4)",
      R"("model_type": "minimax_m2", "num_key_value_heads": 2, "head_dim": 32, "rotary_dim": 16,
         "num_local_experts": 4, "num_experts_per_tok": 4)"};
  for (std::string& config : configs) {
    config = fmt::format(R"({{"vocab_size": 301, "max_position_embeddings": 4096, "num_hidden_layers": 2,
        "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, {}}})",
                         config);
  }
  return configs;
}

std::vector<float> some_logits(const Model& model) {
  Cache cache{model, {.sequences = 2, .max_context = 128}};
  const std::vector<int> tokens = random_tokens(20);
  const std::array sequences{cache.add(), cache.add()};
  std::vector<float> all;
  for (const auto [first, second] : {std::array{20, 3}, {1, 1}, {1, 1}, {1, 5}}) {
    model.forward(cache, std::array{Feed{sequences[0], std::span{tokens}.first(first), first},
                                    Feed{sequences[1], std::span{tokens}.last(second)}});
    std::ranges::copy(cache.logits(), std::back_inserter(all));
  }
  return all;
}

}  // namespace kjit::test
