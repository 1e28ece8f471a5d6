// For both the host compiler and NVRTC.
#pragma once

namespace kjit::device {

/// A positive number that the host has prepared for dividing by. A GPU has no instruction for that, and the
/// few divisions that place a block would hold up its start by a microsecond.
class Divisor {
 public:
  constexpr Divisor(int value = 1) : value_{value} {
    while (1LL << (shift_ - 31) < value) ++shift_;
    reciprocal_ = static_cast<unsigned>((1ULL << shift_) / value + 1);
  }

  constexpr operator int() const { return value_; }

  /// Exact for any dividend that is not negative.
  friend constexpr int operator/(int dividend, const Divisor& divisor) {
    return static_cast<int>(1ULL * static_cast<unsigned>(dividend) * divisor.reciprocal_ >> divisor.shift_);
  }

 private:
  int value_;
  int shift_ = 31;
  unsigned reciprocal_ = 0;
};

}  // namespace kjit::device
