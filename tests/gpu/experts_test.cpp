#include "ops/experts/experts.hpp"

#include "ops/experts/route_experts.hpp"
#include "support/gpu.hpp"

namespace kjit::test {
namespace {

using Samples = std::vector<ops::Sample<Json>>;

Samples random_routers(int count, Random random) {
  Samples samples;
  for (int trial = 0; trial < count; ++trial) {
    const int groups = random.one_of({1, 1, 3, 8, 32});
    const int group_size = random.between(2, std::min(1024 / groups, 1 << random.between(1, 10)));
    const int top_groups = random.between(1, groups);
    const RouteExpertsSpec spec{.dtype = random.one_of({DType::bf16, DType::f16, DType::f32}),
                                .experts = groups * group_size,
                                .top_k = random.between(1, std::min(top_groups * group_size, 32)),
                                .sigmoid = random.coin(),
                                .bias = trial % 2 == 0,
                                .normalize = random.coin(),
                                .scale = random.one_of({1.0, 2.5}),
                                .groups = groups,
                                .top_groups = top_groups,
                                .group_best = trial % 4 == 0 ? 2 : 1,
                                .scales = trial % 3 == 0};
    samples.push_back({ops::spec_to_json(spec), {{"tokens", random.between(1, 40)}}});
  }
  return samples;
}

std::vector<ExpertsSpec> every_format(Random random) {
  using enum Activation;
  std::vector<ExpertsSpec> specs{{},
                                 {.dtype = DType::f16, .geglu = true},
                                 {.bits = 4, .zero_points = true},
                                 {.bits = 6, .sparsity = Sparsity::two_of_four, .group_size = 64},
                                 {.bits = 8, .group_size = 0, .activation = int8},
                                 {.bits = 8, .group_size = 0, .activation = fp8, .fp8 = true},
                                 {.bits = 8, .activation = fp8, .fp8 = true},
                                 {.bits = 4, .group_size = 16, .fp4 = true, .gated = false},
                                 {.bias = true}};
  for (ExpertsSpec& spec : specs) {
    const int step = spec.bits ? 32 : 8;
    spec.experts = random.between(9, 40);
    spec.top_k = random.between(1, 6);
    spec.hidden = step * random.between(64 / step, 352 / step);
    spec.intermediate = step * random.between(32 / step, 288 / step);
  }
  return specs;
}

Samples at_every_size(const std::vector<ExpertsSpec>& specs) {
  Samples samples;
  for (const ExpertsSpec& spec : specs) {
    for (const int tokens : {1, 14, 64 * spec.experts / spec.top_k})
      samples.push_back({ops::spec_to_json(spec), {{"tokens", tokens}}});
  }
  return samples;
}

/// A layer of random experts, in which a test sets the routing.
struct Layer {
  Layer(Gpu& its_gpu, const ExpertsSpec& spec, int tokens)
      : gpu{its_gpu}, op{Experts::compile(gpu.compiler, spec)} {
    for (const ops::Operand& operand :
         ops::Definition<ExpertsSpec>::problem(op.spec(), {{"tokens", tokens}}, false).operands) {
      if (operand.generate)
        tensors.emplace(operand.name, gpu.random(operand.dtype, operand.shape, operand.generate));
    }
  }

  TensorView operator[](const std::string& name) const {
    return tensors.contains(name) ? TensorView{tensors.at(name)} : TensorView{};
  }

  void set(const std::string& name, const ops::Operand::Generator& generate) {
    tensors.insert_or_assign(name, gpu.random((*this)[name].dtype, (*this)[name].shape, generate));
  }

  Experts::Args args(const TensorView& y) const {
    Experts::Args all{.y = y};
    const auto fill = [&](const std::string& name, auto& view) {
      if constexpr (requires { view.shape; }) {
        if (name != "y") view = (*this)[name];
      }
    };
    ops::Definition<ExpertsSpec>::arguments(all, fill);
    return all;
  }

  DeviceTensor run() const {
    DeviceTensor y = gpu.output(op.spec().dtype, (*this)["x"].shape);
    op.execute(gpu.stream, args(y));
    return y;
  }

  /// By the dense ops.
  DeviceTensor through(int expert) const {
    DeviceTensor y;
    for (const bool gated : {true, false}) {
      const ops::ExpertLayer layer{op.spec(), gated};
      const auto own = [&](const char* ending) {
        const TensorView all = (*this)[layer.name + ending];
        return all ? all.slice(0, expert, expert + 1).reshape({all.shape[1], all.shape[2]}) : all;
      };
      const TensorView x = gated ? (*this)["x"] : TensorView{y};
      DeviceTensor next = gpu.output(x.dtype, {x.shape[0], layer.plain.out_features});
      if (layer.packed) {
        QuantLinear::compile(gpu.compiler, *layer.packed)
            .execute(
                gpu.stream,
                {.x = x, .weight = own(""), .scales = own("_scales"), .y = next, .zeros = own("_zeros")});
      } else {
        const TensorView biases = (*this)[layer.name + "_bias"];
        const TensorView bias = biases ? biases.slice(0, expert, expert + 1).reshape({layer.rows()}) : biases;
        Linear::compile(gpu.compiler, layer.plain).execute(gpu.stream, {x, own(""), next, bias});
      }
      y = std::move(next);
    }
    return y;
  }

  Gpu& gpu;
  Experts op;
  std::map<std::string, DeviceTensor> tensors;
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "random routers match float64, ties included") {
  check_parity(random_routers(16, Random{1}));
}

TEST_CASE_FIXTURE(Gpu, "random experts match float64 in every format") {
  check_parity(at_every_size(every_format(Random{2})));
}

TEST_CASE_FIXTURE(Gpu, "the router's and the experts' sm_80 code matches float64") {
  use_sm_80();
  check_parity(random_routers(4, Random{3}));
  check_parity(at_every_size(every_format(Random{4})));
}

TEST_CASE_FIXTURE(Gpu, "a router takes the first of equals, and shows a NaN in its weights") {
  const DeviceTensor logits =
      upload(DType::f32, {3, 4}, {0, -0.0, 0, 0, 1, 2, NAN, 3, -HUGE_VAL, 5, -HUGE_VAL, -HUGE_VAL});
  const DeviceTensor chosen = output(DType::i32, {3, 2});
  const DeviceTensor weights = output(DType::f32, {3, 2});
  for (const bool sigmoid : {false, true}) {
    RouteExperts::compile(compiler, {.experts = 4, .top_k = 2, .sigmoid = sigmoid})
        .execute(stream, {logits, chosen, weights});
    CHECK(values_of(chosen) == std::vector<double>{0, 1, 2, 3, 1, 0});
    CHECK(std::isnan(values_of(weights)[2]));
    CHECK(values_of(weights)[5] == 0);
  }
}

TEST_CASE_FIXTURE(Gpu, "all tokens on one expert get the bits of its two dense layers") {
  for (const ExpertsSpec& spec : every_format(Random{2})) {
    CAPTURE(to_json(spec));
    for (const int tokens : {1, 270, 2500}) {
      Layer layer{*this, spec, tokens};
      layer.set("chosen",
                [&](std::int64_t index, double /*noise*/) { return index % spec.top_k == 0 ? 7 : -1; });
      layer.set("weights",
                [&](std::int64_t index, double /*noise*/) { return index % spec.top_k == 0 ? 1 : NAN; });
      CHECK((values_of(layer.run()) == values_of(layer.through(7))));
    }
  }
}

TEST_CASE_FIXTURE(Gpu, "a token's experts give the same bits alone, among others, and from a graph") {
  constexpr int tokens = 700;
  for (const ExpertsSpec& spec : every_format(Random{2})) {
    CAPTURE(to_json(spec));
    const Layer layer{*this, spec, tokens};
    const DeviceTensor together = layer.run();
    const DeviceTensor apart = output(spec.dtype, together.shape);
    const DeviceTensor workspace = output(DType::u8, {layer.op.workspace_bytes(layer.args(apart))});
    Graph::capture(stream, [&] {
      for (int first = 0, count = 1; first < tokens; first += count, count = 2 * count + 1) {
        const int end = std::min(first + count, tokens);
        Experts::Args some = layer.args(apart.slice(0, first, end));
        for (ConstTensorView* view : {&some.x, &some.chosen, &some.weights})
          *view = view->slice(0, first, end);
        some.workspace = workspace;
        layer.op.execute(stream, some);
      }
    }).launch(stream);
    CHECK(same_bits(apart, together));
    CHECK(same_bits(layer.run(), together));
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
