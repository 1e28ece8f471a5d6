// The end of a linear layer: bias, epilogue and residual in f32, and then the one rounding.
#pragma once

#include "../common/four.cuh"
#include "../common/snippet.cuh"
#include "layer.h"
#include "pipeline.cuh"

namespace kjit::device {

struct Unscaled {
  Four<float> operator()(const Four<float>& sums, int /*turn*/, int /*half*/) const { return sums; }
};

/// Each thread of a group keeps to four features, and takes every few tokens. If `Ragged`, the count of
/// features may be any, and so they are read and written one by one.
template <class Config, bool Ragged = false>
class FeatureWriter {
  using T = typename Config::Element;
  using Output = typename Config::Output;
  using Epilogue = typename Config::Epilogue;

 public:
  /// With a gate, the lower half of a group's rows are the up rows that go with the gate rows above them.
  KJIT_CONSTANT int features = Config::gated ? group_rows / 2 : group_rows;
  KJIT_CONSTANT int tokens_at_once = group_threads / (features / 4);

  /// As a Four, each element would get a register of its own.
  struct alignas(Four<Output>) Words : Array<u32, sizeof(Output)> {
    Four<Output> four() const { return reinterpret_cast<const Four<Output>&>(*this); }
  };

  /// A thread's part of a pass.
  using Residual = Array<Words, pass_columns / tokens_at_once>;

  static int row() { return threadIdx.x % (features / 4) * 4; }
  static int column() { return threadIdx.x % group_threads / (features / 4); }

  /// Made before the product, which then hides the loading of the bias and the making of addresses.
  FeatureWriter(const LayerOutput& p, int first_feature, Range tokens, int expert = 0)
      : tensors_{Epilogue{}, p.inputs},
        tokens_{tokens},
        expert_{expert},
        y_step_{p.y_stride * tokens_at_once},
        residual_step_{p.residual_stride * tokens_at_once},
        narrow_residual_{!same_type<T, Output> && !p.wide_residual} {
    const int feature = first_feature + row();
    feature_ = min(feature, p.features - (Ragged ? 1 : 4));
    const int token = tokens.begin + column();
    rows_ = p.features - feature;
    columns_ = rows_ > 0 ? tokens.size() : 0;
    y_ = static_cast<Output*>(p.y) + token * p.y_stride + feature;
    residual_ = static_cast<const u8*>(p.residual) +
                (token * p.residual_stride + feature) * (narrow_residual_ ? sizeof(T) : sizeof(Output));
    if (!Config::bias || columns_ == 0) return;
    const int own = expert * p.features * (Config::gated ? 2 : 1) + feature;
    if constexpr (Ragged) {
#pragma unroll
      for (int i = 0; i < 4; ++i) bias_.elements[i] = static_cast<const T*>(p.bias)[own + min(i, rows_ - 1)];
    } else {
      bias_ = Four<T>::at(p.bias, own);
    }
    if constexpr (Config::gated) up_bias_ = Four<T>::at(p.bias, p.features + own);
  }

  auto token_of() const {
    return [this](int tile_column) { return tokens_.begin + tile_column; };
  }

  /// For the pass from the tile's column `from` on. The block has these `columns`.
  Residual residual_of(int from, Range columns) const {
    const int first = from / tokens_at_once;
    Residual residual{};  // or those not loaded would stay alive from tile to tile
#pragma unroll
    for (int i = 0; i < residual.size; ++i) {
      if (Config::residual && own_of(columns).holds((first + i) * tokens_at_once))
        residual[i] = residual_at((first + i) * residual_step_);
    }
    return residual;
  }

  /// Brings the group's into L2, with a thread for each token.
  template <int MaxWidth>
  void prefetch_residual(const LayerOutput& p, Range columns) const {
#pragma unroll
    for (int i = 0; i < ceil_div(MaxWidth, group_threads); ++i) {
      const int own = i * group_threads + threadIdx.x % group_threads;
      if (own < columns_ && columns.holds(own))
        prefetch_into_l2(residual_ + (own - column()) * p.residual_stride * sizeof(T));
    }
  }

  /// `scale(four sums, turn, half of the group)` comes first. A thread's tokens are numbered by their turn,
  /// from 0. `row_of(a column of the tile)` is what the epilogue takes for its row.
  template <class Scale, class RowOf>
  void write(const Pass& pass, const Scale& scale, const RowOf& row_of, const Residual& residual) const {
    if (Config::has_snippet && tokens_.size() == 0) return;
    constexpr int rounds = Residual::size;
    const Range own = own_of(pass.own);
    const int first = pass.first / tokens_at_once;
    Array<Four<Output>, rounds> y;
#pragma unroll
    for (int i = 0; i < rounds; ++i) {
      const float* sums = pass.column(column() + i * tokens_at_once);
      const auto scaled = [&](int half) {
        return scale(Four<float>::at(sums, half * features + row()), first + i, half);
      };
      const Four<float> upper = scaled(0);
      const Four<float> lower = Config::gated ? scaled(1) : upper;
      y[i] = Four<Output>::round(
          finish(upper, lower, residual[i].four(),
                 row_of(min(column() + (first + i) * tokens_at_once, tokens_.size() - 1))));
    }
    Output* place = y_ + first * y_step_;
#pragma unroll
    for (int i = 0; i < rounds; ++i, place += y_step_)
      store_if(own.holds((first + i) * tokens_at_once), y[i],
               Config::has_snippet ? place : y_ + (first + i) * y_step_);
  }

  /// All loads come first, since y may be the residual and no load can then pass a store.
  template <class Scale, class RowOf>
  void write(const Pass& pass, const Scale& scale, const RowOf& row_of) const {
    write(pass, scale, row_of, residual_of(pass.first, pass.own));
  }

  template <class Scale = Unscaled>
  void write(const Pass& pass, const Scale& scale = {}) const {
    write(pass, scale, token_of());
  }

 private:
  Range own_of(Range columns) const {
    return {columns.begin - column(), min(columns.end, columns_) - column()};
  }

  Words residual_at(i64 index) const {
    if (!narrow_residual_) return *reinterpret_cast<const Words*>(residual_ + index * sizeof(Output));
    const auto four = Four<T>::at(residual_, index);
    const auto wide = Four<Output>::round({four[0], four[1], four[2], four[3]});
    return reinterpret_cast<const Words&>(wide);
  }

  void store_if(bool wanted, const Four<Output>& y, Output* place) const {
    if constexpr (!Ragged) y.store_if(wanted, place);
#pragma unroll
    for (int i = 0; Ragged && i < 4; ++i) {
      if (wanted && i < rows_) place[i] = y.elements[i];
    }
  }

  Array<float, 4> finish(const Four<float>& own, const Four<float>& up, const Four<Output>& residual,
                         int y_row) const {
    Array<float, 4> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = Epilogue::apply(tensors_, Config::bias ? own[i] + bias_[i] : own[i],
                                  Config::bias ? up[i] + up_bias_[i] : up[i], y_row,
                                  feature_ + (Ragged ? max(min(i, rows_ - 1), 0) : i), expert_);
      if constexpr (Config::residual) values[i] += residual[i];
    }
    return values;
  }

  SnippetTensors tensors_;
  Range tokens_;
  int expert_;
  int feature_;  // as a snippet gets it, which is never outside y
  Output* y_;
  const u8* residual_;
  i64 y_step_;
  i64 residual_step_;
  bool narrow_residual_;  // narrower than y
  int rows_;              // from the thread's first to the end of y
  int columns_;           // of the tile that are inside y
  Four<T> bias_{};
  Four<T> up_bias_{};
};

}  // namespace kjit::device
