#include <limits>
#include <set>

#include "core/math.hpp"
#include "ops/gram/gram.hpp"
#include "ops/matrix/linear.hpp"
#include "ops/quant/quant_linear.hpp"
#include "support/bind.hpp"

namespace kjit::test {
namespace {

using device::Schedule;

auto bind_layer(const LinearSpec& spec, int rows, Arch arch = Arch::sm_90a) {
  return bind(spec,
              {.x = tensor({rows, spec.in_features}),
               .weight = tensor({spec.out_features, spec.in_features}),
               .y = tensor({rows, spec.out_features})},
              arch);
}

/// Each tile once, each step of a tile once, and each column of its sums stored once.
bool covers_all_once(const Schedule& schedule) {
  std::set<std::pair<int, int>> tiles;
  for (int job = 0; job < schedule.jobs(); ++job) {
    for (int rank = 0; rank <= schedule.paired; ++rank) {
      const auto [down, across] = schedule.tile(job, rank);
      if (down >= schedule.down << schedule.paired || across >= schedule.across.tiles ||
          !tiles.emplace(down, across).second)
        return false;
    }
  }
  int step = 0;
  int fragment = 0;
  for (int rank = 0; rank < schedule.splits; ++rank) {
    const device::Range steps = schedule.steps_of(rank);
    const device::Range fragments = schedule.fragments_of(rank);
    if (steps.begin != step || steps.size() < 1 || fragments.begin != fragment) return false;
    step = steps.end;
    fragment = fragments.end;
  }
  return step == schedule.steps && fragment * device::fragment_columns == schedule.width;
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("any layer with any tuning gets a schedule that fits and covers it") {
  Random random{1};
  for (int trial = 0; trial < 600; ++trial) {
    const Arch arch = random.one_of({Arch::sm_90a, Arch::sm_90a, Arch::sm_80, Arch::sm_86});
    const auto size = [&](int bits) { return random.between(1, 1 << random.between(0, bits)); };
    const auto or_unset = [&](int value) { return random.coin() ? value : 0; };
    const LinearSpec spec{.in_features = 8 * size(11),
                          .out_features = 8 * size(11),
                          .tuning = {or_unset(random.one_of({64, 128})), or_unset(8 * random.between(1, 32)),
                                     or_unset(arch == Arch::sm_90a ? random.between(1, 8) : 1),
                                     or_unset(random.between(2, 24))}};
    const int rows = size(11);
    INFO(to_json(spec), " at ", rows, " rows on ", to_string(arch));
    const int group_size = random.one_of({0, 32, 128});
    const QuantLinearSpec quantised{.in_features = 4 * spec.in_features,
                                    .out_features = spec.out_features,
                                    .bits = random.one_of({4, 6, 8}),
                                    .sparsity = random.one_of({Sparsity::none, Sparsity::two_of_four}),
                                    .group_size = group_size,
                                    .activation = group_size == 0 ? Activation::int8 : Activation::floating,
                                    .tuning = spec.tuning};
    const auto tiling = ops::Definition<QuantLinearSpec>::plan(quantised, arch).tiling;
    for (const Schedule& schedule :
         {bind_layer(spec, rows, arch).params.schedule, tiling.choose(rows, 132).schedule}) {
      CHECK(schedule.stages >= 2);
      CHECK(schedule.shared_bytes() <= ops::shared_bytes_for_each(1, arch));
      CHECK(schedule.across.tiles == ceil_div(rows, schedule.width));
      CHECK(schedule.across.tiles == ceil_div(rows, schedule.span));
      CHECK(schedule.span <= schedule.width);
      CHECK((schedule.down << schedule.paired) * schedule.groups * device::group_rows >= spec.out_features);
      CHECK(covers_all_once(schedule));
    }
  }
}

TEST_CASE("one layer takes narrow split tiles for one row, and wide ones for many") {
  const LinearSpec spec{.in_features = 4096, .out_features = 4096};
  CHECK(bind_layer(spec, 1).params.schedule.width == 8);
  CHECK(bind_layer(spec, 1).config.grid.x == 128);
  CHECK(bind_layer(spec, 128).params.schedule.splits == 2);
  CHECK(bind_layer(spec, 384).params.schedule.width == 192);
  CHECK(bind_layer({.in_features = 4096, .out_features = 6144}, 384).config.grid.x ==
        128);  // of three groups
  CHECK(bind_layer(spec, 520).params.schedule.width == 136);
  CHECK(bind_layer(spec, 520).params.schedule.span == 130);
  CHECK(bind_layer(spec, 4096).params.schedule.width == 256);
}

TEST_CASE("bf12 may take three groups where bf16 has two, and never has other splits") {
  const auto choose = [](int inputs, int outputs, int rows, bool bf12) {
    const LinearSpec spec{.in_features = inputs, .out_features = outputs, .bf12 = bf12};
    return ops::Definition<LinearSpec>::plan(spec, Arch::sm_90a).tiling.choose(rows, 132).schedule;
  };
  CHECK(choose(4096, 24576, 520, false).groups == 2);
  CHECK(choose(4096, 24576, 520, true).groups == 3);
  CHECK(choose(4096, 24576, 4096, true).groups == 2);
  Random random{3};
  for (int trial = 0; trial < 2000; ++trial) {
    const int inputs = 64 * random.between(1, 200);
    const int outputs = 16 * random.between(1, 1 << random.between(4, 11));
    const int rows = random.between(1, 1000);
    INFO(rows, " x ", inputs, " to ", outputs);
    REQUIRE(choose(inputs, outputs, rows, true).splits == choose(inputs, outputs, rows, false).splits);
  }
}

TEST_CASE("a quantised layer fills the chip at one row") {
  const auto choose = [](int outputs, int rows) {
    return ops::Definition<QuantLinearSpec>::plan({DType::bf16, 4096, outputs, 4, Sparsity::none},
                                                  Arch::sm_90a)
        .tiling.choose(rows, 132);
  };
  for (const int rows : {1, 16}) {
    CHECK(choose(4096, rows).schedule.splits == 2);
    CHECK(choose(4096, rows).config.grid.x == 128);
    CHECK(choose(28672, rows).config.grid.x == 448);
  }
  CHECK(choose(4096, 4096).schedule.width == 256);
  CHECK(choose(4096, 4096).schedule.paired == 1);
}

TEST_CASE("a prepared divisor divides exactly") {
  Random random{2};
  constexpr int most = std::numeric_limits<int>::max();
  for (int trial = 0; trial < 2000; ++trial) {
    const int divisor = random.between(1, most >> random.between(0, 30));
    for (const int dividend :
         {0, divisor - 1, divisor, random.between(0, most), most / divisor * divisor - 1, most})
      REQUIRE(dividend / device::Divisor{divisor} == dividend / divisor);
  }
}

TEST_CASE("the folded triangle holds each upper tile once") {
  for (int side = 1; side < 40; ++side) {
    const device::FoldedTriangle triangle{side};
    std::set<std::pair<int, int>> upper;
    for (int i = 0; i < triangle.down() * triangle.across(); ++i) {
      const auto [down, across] = triangle.unfold({i / triangle.across(), i % triangle.across()});
      if (0 <= down && down <= across && across < side) upper.emplace(down, across);
    }
    CHECK(std::ssize(upper) == side * (side + 1) / 2);
    CHECK(std::ssize(upper) == triangle.down() * triangle.across());
  }
}

TEST_CASE("gram's workspace has a bound, and aligned 16-bit rows need none") {
  const auto workspace = [](DType dtype, int rows, int columns) {
    return bind(GramSpec{dtype, columns}, {.x = tensor({rows, columns}, dtype),
                                           .packed = tensor({ops::packed_elements(columns)}, DType::f32)})
        .workspace_bytes;
  };
  CHECK(workspace(DType::bf16, 100, 4096) == 0);
  CHECK(workspace(DType::bf16, 100, 4097) > 0);
  CHECK(workspace(DType::f32, 1 << 30, 14336) <= 128U << 20U);
}

TEST_CASE("bad layers and their tensors are refused by name") {
  const LinearSpec spec{.in_features = 64, .out_features = 32};
  const LinearSpec::Args good{.x = tensor({3, 64}), .weight = tensor({32, 64}), .y = tensor({3, 32})};
  const auto with_x = [&](const TensorView& x) {
    return bind(spec, {.x = x, .weight = good.weight, .y = good.y});
  };
  CHECK_ERROR(InvalidArgument, "in_features", bind(LinearSpec{.in_features = 60, .out_features = 32}, good));
  CHECK_ERROR(InvalidArgument, "weight: expected shape [64, 64]",
              bind(LinearSpec{.in_features = 64, .out_features = 32, .swiglu = true}, good));
  CHECK_ERROR(InvalidArgument, "bias is missing",
              bind(LinearSpec{.in_features = 64, .out_features = 32, .bias = true}, good));
  CHECK_ERROR(InvalidArgument, "x: its address and its strides", with_x(strided({3, 64}, {68, 1})));
  CHECK_ERROR(InvalidArgument, "x: its rows must ascend", with_x(strided({3, 64}, {0, 1})));
}

TEST_SUITE_END();

}  // namespace kjit::test
