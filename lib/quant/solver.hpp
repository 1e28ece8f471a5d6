// The little that GPTQ needs of cuSOLVER and cuBLAS. Matrices are of f32, column by column.
#pragma once

#include <memory>

#include <kjit/runtime/context.hpp>

namespace kjit::quant {

class Solver {
 public:
  /// Loads both libraries, or throws Unavailable.
  explicit Solver(Context context);
  Solver(const Solver&) = delete;
  Solver& operator=(const Solver&) = delete;
  ~Solver();

  /// Puts L, where the matrix is LLᵀ, in its lower triangle. Waits, and gives false if it found that there is
  /// none.
  bool factor(const Stream& stream, float* matrix, int size) const;

  struct Columns {
    float* data;
    int count;
    int stride;
  };

  /// c = aᵀb, plus c if `add`. The columns of a and b have `depth` elements.
  void multiply(const Stream& stream, Columns a, Columns b, int depth, Columns c, bool add) const;

  /// Puts (LLᵀ)⁻¹b in b's place, where L is what `factor` left.
  void solve(const Stream& stream, const float* factor, int size, Columns b) const;

  /// sums += aᵀb. For once these go row by row: [tokens, m] and [tokens, n] of bf16, into a dense [m, n].
  void add_products(const Stream& stream, const ConstTensorView& a, const ConstTensorView& b,
                    float* sums) const;

 private:
  Context context_;
  void* blas_ = nullptr;
  void* solver_ = nullptr;
};

}  // namespace kjit::quant
