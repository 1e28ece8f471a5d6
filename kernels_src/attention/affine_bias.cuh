// Numbers that are affine in a key's position, as ALiBi's bias is. A snippet that compiles on them is
// proven to be so, and one evaluation then serves a whole tile.
#pragma once

#include "../common/snippet.cuh"

namespace kjit::device {

/// `Scores` times the score, plus `value` at some key, plus `slope` for each key after that.
template <int Scores, class T>
struct Affine {
  T value;
  T slope;
};

template <class T>
concept SignedNumber = requires(T x) {
  requires same_type<decltype(+x), int> || same_type<decltype(+x), i64> || same_type<T, float> ||
      same_type<T, double>;
};

template <int A, class T, int B, class U>
auto operator+(Affine<A, T> a, Affine<B, U> b) {
  return Affine<A + B, decltype(a.value + b.value)>{a.value + b.value, a.slope + b.slope};
}

template <int A, class T>
Affine<-A, T> operator-(Affine<A, T> a) {
  return {-a.value, -a.slope};
}

template <int A, class T, int B, class U>
auto operator-(Affine<A, T> a, Affine<B, U> b) {
  return a + -b;
}

template <int A, class T>
auto operator+(Affine<A, T> a, SignedNumber auto b) {
  return a + Affine<0, decltype(+b)>{b, 0};
}

template <int A, class T>
auto operator+(SignedNumber auto a, Affine<A, T> b) {
  return b + a;
}

template <int A, class T>
auto operator-(Affine<A, T> a, SignedNumber auto b) {
  return a + -b;
}

template <int A, class T>
auto operator-(SignedNumber auto a, Affine<A, T> b) {
  return -b + a;
}

template <class T>
auto operator*(Affine<0, T> a, SignedNumber auto b) {
  return Affine<0, decltype(a.value * b)>{a.value * b, a.slope * b};
}

template <class T>
auto operator*(SignedNumber auto a, Affine<0, T> b) {
  return b * a;
}

/// Integers round as they divide, which is not affine.
template <class T, SignedNumber U>
auto operator/(Affine<0, T> a, U b) requires(same_type<decltype(a.value / b), float>) {
  return Affine<0, float>{a.value / b, a.slope / b};
}

using Bias = Affine<1, float>;

/// Whether the score's snippet only adds such a bias.
template <class Config>
KJIT_CONSTANT bool is_tilted = Config::changes_scores&&
    same_type<decltype(Config::Score::apply_generic({}, Bias{}, 0, 0, 0, Affine<0, int>{})), Bias>;

/// Zeros unless it does.
template <class Config>
Bias bias_at(const SnippetTensors& tensors, int sequence, int head, int query, int key) {
  if constexpr (is_tilted<Config>) {
    return Config::Score::apply_generic(tensors, Bias{}, sequence, head, query, Affine<0, int>{key, 1});
  } else {
    return {};
  }
}

}  // namespace kjit::device
