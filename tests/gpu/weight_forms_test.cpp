// bf12 and the exact head change no result.

#include <kjit/serving/scheduler.hpp>

#include "engine/bf12_packer.hpp"
#include "engine/model_state.hpp"
#include "ops/matrix/linear.hpp"
#include "registry/operands.hpp"
#include "support/gpu.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

using enum DecoderEngine;

constexpr std::string_view llama = R"({
  "model_type": "llama", "vocab_size": 5003, "hidden_size": 192, "intermediate_size": 1600,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48,
  "tie_word_embeddings": false, "max_position_embeddings": 4096})";

constexpr std::string_view capped_gemma = R"({
  "model_type": "gemma2", "vocab_size": 70001, "hidden_size": 1088, "intermediate_size": 64,
  "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
  "final_logit_softcapping": 1.0, "max_position_embeddings": 4096})";

/// Runs of 1,024 have from none to all of their weights outside any window.
double awkward(std::int64_t index, double noise, bool finite) {
  const std::array<double, 7> rare{0, -0.0, 1e-39, -3e-20, 1e-7, HUGE_VAL, NAN};
  const double share = std::array{0.0, 0.001, 0.004, 0.01, 0.7}[index / 16384 % 5];
  const double chance = std::erfc(std::abs(registry::noise_at(7, index)) / std::sqrt(2));
  return chance < share ? rare[index % (finite || share < 0.5 || index % 16384 > 64 ? 5 : 7)] : noise / 16;
}

struct Forms : Gpu {
  Model load(const models::WeightForms& forms) const {
    return models::load_model(&compiler, models::Checkpoint{folder.path()}, {}, forms);
  }

  void check_linear(LinearSpec spec, std::initializer_list<int> sizes) {
    const Dims shape{spec.out_features * (spec.swiglu ? 2 : 1), spec.in_features};
    const DeviceTensor plain =
        random(DType::bf16, shape, [](auto i, auto noise) { return awkward(i, noise, false); });
    const DeviceTensor units = output(DType::i32, ops::bf12_shape(shape[0], shape[1]));
    const DeviceTensor again = output(DType::bf16, shape);
    const models::Arena arena{context, stream};
    Buffer<std::byte> overflow;
    models::Bf12Packer packer{
        compiler, arena,
        std::array{std::make_shared<const models::Source>(models::Source{.shape = shape, .bf12 = true})}};
    stream.copy(packer.plain(), plain.data, 2 * shape.elements());
    packer.pack(units, overflow);
    packer.finish();
    packer.unpack(units);
    stream.copy(again.data, packer.plain(), 2 * shape.elements());
    REQUIRE(same_bits(again, plain));
    CHECK(overflow.size() > 0);
    CHECK(overflow.size() < shape.elements() * 3 / 4);

    const Linear usual = Linear::compile(compiler, spec);
    spec.bf12 = true;
    const Linear packed = Linear::compile(compiler, spec);
    for (const int rows : sizes) {
      const DeviceTensor x = random(DType::bf16, {rows, spec.in_features}, ops::activation);
      const DeviceTensor expected = output(*spec.output_dtype, {rows, spec.out_features});
      const DeviceTensor found = output(*spec.output_dtype, {rows, spec.out_features});
      usual.execute(stream, {x, plain, expected});
      packed.execute(stream, {x, units, found});
      CHECK_MESSAGE(same_bits(found, expected), to_json(spec), ", rows: ", rows);
    }
  }

  void check_bf12(int blocks) const {
    write_random_model(folder, llama);
    for (const auto& [name, count] :
         {std::pair{"0.mlp.up_proj", 1600 * 192}, {"1.mlp.down_proj", 1600 * 192}})
      overwrite(folder, fmt::format("model.language_model.layers.{}.weight", name), 0, count,
                [](std::int64_t i) { return awkward(i, registry::noise_at(3, i), true); });
    const auto logits_of = [&](const Model& model, DecoderEngine engine) {
      Cache cache{model, {.sequences = 1, .max_context = 600, .engine = engine, .max_blocks = blocks}};
      const SequenceId sequence = cache.add();
      std::vector<float> all;
      for (const int count : {300, 1, 2, 7, 16}) {
        model.forward(cache, std::array{Feed{sequence, random_tokens(count), count}});
        REQUIRE((count > 16 || cache.engine() == engine));
        std::ranges::copy(cache.logits(), std::back_inserter(all));
      }
      return all;
    };
    const Model plain = load({.bf12 = false});
    const Model packed = load({.bf12 = true});
    REQUIRE(std::ranges::all_of(models::config_of(packed).matrices(), &models::Source::bf12));
    for (const DecoderEngine engine : {composed, megakernel})
      CHECK_MESSAGE((logits_of(packed, engine) == logits_of(plain, engine)), to_string(engine));
  }

  /// Gives the tokens of a greedy run.
  std::vector<int> check_exact_head(int blocks) const {
    const DecoderOptions options{.max_context = 400, .engine = megakernel, .max_blocks = blocks};
    const Model model = load({.exact_head = true});
    REQUIRE(models::config_of(model).head.screen);
    Decoder screened{model, options};
    REQUIRE(screened.engine() == megakernel);
    const std::vector<int> prompt = random_tokens(20);
    const std::vector<int> tokens =
        screened.generate(prompt, {.max_tokens = 200, .end_tokens = std::vector<int>{}});
    const std::vector<float> after = screened.logits();

    std::vector<std::vector<float>> heard;
    screened.reset();
    const auto listen = [&](int /*token*/) { return !heard.emplace_back(screened.logits()).empty(); };
    screened.generate(prompt, {.max_tokens = 3, .end_tokens = std::vector<int>{}, .on_token = listen});

    screened.reset();
    screened.prefill(prompt);
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      const std::vector<float> logits = screened.logits();
      REQUIRE(tokens[i] == std::ranges::max_element(logits) - logits.begin());
      if (i >= 1 && i <= heard.size()) CHECK((heard[i - 1] == logits));
      screened.step(tokens[i]);
    }
    CHECK((screened.logits() == after));
    return tokens;
  }

  TempDir folder;
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Forms, "linear gives the same bits in bf12, whatever the weights") {
  const LinearSpec spec{.in_features = 1088, .out_features = 400, .output_dtype = DType::f32};
  for (const bool gated : {false, true}) {
    for (const int features : {0, 64, 128, 192}) {
      LinearSpec own = spec;
      own.swiglu = gated;
      own.tuning.tile_features = features;
      if (features < 192 || compiler.arch() == Arch::sm_90a)
        check_linear(own, {1, 13, 30, 64, 90, 130, 200, 256, 9000});
    }
  }
  check_linear(
      {.in_features = 576, .out_features = 2704, .output_dtype = DType::f32, .epilogue = "value * value"},
      {5, 4000});
}

TEST_CASE_FIXTURE(Forms, "a model gives the same bits in bf12 on both engines") { check_bf12(1000); }

TEST_CASE_FIXTURE(Forms, "the sm_86 code gives the same bits in bf12, and has the exact head") {
  use_code_for(Arch::sm_86);
  check_bf12(28);
  check_exact_head(28);
}

TEST_CASE_FIXTURE(Forms, "the exact head picks the first of the best, and whoever asks gets all logits") {
  write_random_model(folder, llama);
  const std::vector<int> tokens = check_exact_head(1000);
  CHECK(std::set(tokens.begin(), tokens.end()).size() > 5);

  // Every row has twins in other blocks, and near twins that INT8 cannot tell from it.
  overwrite(folder, "lm_head.weight", 0, 5003 * 192, [](std::int64_t i) {
    return registry::noise_at(5, i % (50 * 192)) / 8 * (i / 192 % 150 >= 100 && i % 192 == 0 ? 1.01 : 1);
  });
  CHECK(std::ranges::max(check_exact_head(1000)) < 150);
  overwrite(folder, "lm_head.weight", 0, 5003 * 192, [](std::int64_t /*i*/) { return 0; });
  CHECK(std::ranges::max(check_exact_head(1000)) == 0);
}

TEST_CASE_FIXTURE(Forms, "the exact head serves capped logits, and many rows a block") {
  write_random_model(folder, capped_gemma);
  check_exact_head(9);
}

TEST_CASE_FIXTURE(Forms, "a scheduler's new weights reach bf12 and the exact head") {
  write_random_model(folder, llama);
  const DeviceTensor head = random(DType::bf16, {5003, 192}, ops::normal);
  const DeviceTensor up =
      random(DType::f32, {1600, 192}, [](auto i, auto noise) { return awkward(i, noise, true); });
  stream.synchronize();
  const auto answers = [&](const models::WeightForms& forms) {
    Scheduler scheduler{load(forms), {.sequences = 1, .tokens = 1024, .engine = megakernel}};
    const auto ask = [&] {
      return scheduler
          .submit({.prompt = random_tokens(30), .max_tokens = 60, .end_tokens = std::vector<int>{}})
          .read_all()
          .tokens;
    };
    const std::vector<int> before = ask();
    scheduler.update_weights({{"lm_head.weight", head}, {"model.layers.1.mlp.up_proj.weight", up}});
    return std::pair{before, ask()};
  };
  const auto expected = answers({false, false});
  CHECK(expected.first != expected.second);
  CHECK((answers({true, true}) == expected));
}

TEST_SUITE_END();

}  // namespace kjit::test
