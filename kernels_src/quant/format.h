// What a quantised weight is: an element of some type, times a scale of some kind. For both the host compiler
// and NVRTC.
#pragma once

namespace kjit::device {

enum class WeightType : int { int4, int6, int8, e4m3, count };

struct WeightElement {
  const char* name;
  int bits;
  bool is_integer;
  int largest;
  int nan_bits;  // that are all set in a NaN, if it has one
};

constexpr WeightElement element_of(WeightType type) {
  switch (type) {
    case WeightType::int4:
      return {"int4", 4, true, 7};
    case WeightType::int6:
      return {"int6", 6, true, 31};
    case WeightType::int8:
      return {"int8", 8, true, 127};
    default:
      return {"fp8", 8, false, 448, 0x7f};
  }
}

constexpr bool is_integer(WeightType type) { return element_of(type).is_integer; }

/// `count` if there is none.
constexpr WeightType weight_type(int bits, bool integer) {
  int type = 0;
  for (; type < static_cast<int>(WeightType::count); ++type) {
    if (element_of(WeightType{type}).bits == bits && is_integer(WeightType{type}) == integer) break;
  }
  return WeightType{type};
}

/// Which weights share a scale.
enum class ScaleKind : int {
  row,
  group,  // some inputs of a row
  block,  // some inputs of a warp's rows, in f32
};

constexpr ScaleKind scale_kind(WeightType type, int group_size) {
  return group_size == 0 ? ScaleKind::row : type == WeightType::e4m3 ? ScaleKind::block : ScaleKind::group;
}

}  // namespace kjit::device
