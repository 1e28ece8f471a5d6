// What a quantised weight is: an element of some type, times a scale of some kind. For both the host compiler
// and NVRTC.
#pragma once

namespace kjit::device {

enum class WeightType : int { int4, int6, int8, e4m3, nvfp4, mxfp4, count };

struct WeightElement {
  const char* name;
  int bits;
  bool is_integer;
  int largest;
  int nan_bits;    // that are all set in a NaN, if it has one
  int group_size;  // if the type fixes it
};

constexpr WeightElement element_of(WeightType type) {
  switch (type) {
    case WeightType::int4:
      return {"int4", 4, true, 7};
    case WeightType::int6:
      return {"int6", 6, true, 31};
    case WeightType::int8:
      return {"int8", 8, true, 127};
    case WeightType::nvfp4:
      return {"nvfp4", 4, false, 6, 0, 16};
    case WeightType::mxfp4:
      return {"mxfp4", 4, false, 6, 0, 32};
    default:
      return {"fp8", 8, false, 448, 0x7f};
  }
}

constexpr bool is_integer(WeightType type) { return element_of(type).is_integer; }
constexpr bool is_fp4(WeightType type) { return element_of(type).group_size != 0; }

/// `count` if there is none.
constexpr WeightType weight_type(int bits, bool integer, int group_size = 0) {
  int type = 0;
  for (; type < static_cast<int>(WeightType::count); ++type) {
    const WeightElement own = element_of(WeightType{type});
    if (own.bits == bits && own.is_integer == integer &&
        (own.group_size == 0 || own.group_size == group_size))
      break;
  }
  return WeightType{type};
}

/// Which weights share a scale.
enum class ScaleKind : int {
  row,
  group,  // some inputs of a row
  block,  // some inputs of a warp's rows, in f32
  micro,  // FP4's few inputs of a row, in a byte. NVFP4 also has one in f32 for the whole row
};

constexpr ScaleKind scale_kind(WeightType type, int group_size) {
  if (is_fp4(type)) return ScaleKind::micro;
  return group_size == 0 ? ScaleKind::row : type == WeightType::e4m3 ? ScaleKind::block : ScaleKind::group;
}

}  // namespace kjit::device
