// Checks on a spec's fields. Each throws InvalidArgument, naming the field, its limit and its value.
#pragma once

#include <initializer_list>
#include <string_view>

#include <kjit/core/dtype.hpp>

#include "core/fail.hpp"

namespace kjit::ops {

inline constexpr int max_heads = 65536;
inline constexpr int max_tokens = 1 << 24;

/// `why`, if given, says where the limit comes from.
void require_range(std::string_view field, int value, int least, int most, std::string_view why = {});
void require_pow2(std::string_view field, int value, int least, int most, std::string_view why = {});
void require_multiple(std::string_view field, int value, int step);

/// Heads that share those of another kind in equal groups.
void require_groups(std::string_view field, int heads, std::string_view shared_field, int shared);

/// The value must also be a finite f32, since that is what kernels compute in.
void require_positive(std::string_view field, double value);
void require_not_negative(std::string_view field, double value);

void require_dtype(std::string_view field, DType value,
                   std::initializer_list<DType> allowed = {DType::bf16, DType::f16, DType::f32});

void require_row_scales(const auto& spec) {
  if (spec.row_scales && (spec.dtype != DType::bf16 || spec.cache_dtype != DType::e4m3))
    fail("row_scales needs a dtype of bf16 and a cache_dtype of e4m3");
}

}  // namespace kjit::ops
