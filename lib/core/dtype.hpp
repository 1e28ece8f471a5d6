// What each dtype is called, here and in other libraries.
#pragma once

#include <array>
#include <optional>
#include <span>

#include <kjit/core/dtype.hpp>

namespace kjit {

/// DLPack's numbers.
enum class DTypeCode : std::uint8_t {
  integer = 0,
  unsigned_integer = 1,
  floating = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  e4m3 = 10
};

struct DTypeInfo {
  DType dtype;
  DTypeCode code;
  std::string_view name;
  std::string_view aliases;
};

/// In the enum's order.
inline constexpr auto dtype_table =
    std::to_array<DTypeInfo>({{DType::bf16, DTypeCode::bfloat, "bf16", "bfloat16"},
                              {DType::f16, DTypeCode::floating, "f16", "float16 fp16 half"},
                              {DType::f32, DTypeCode::floating, "f32", "float32 fp32 float"},
                              {DType::i32, DTypeCode::integer, "i32", "int32 int"},
                              {DType::i64, DTypeCode::integer, "i64", "int64"},
                              {DType::u8, DTypeCode::unsigned_integer, "u8", "uint8"},
                              {DType::e4m3, DTypeCode::e4m3, "e4m3", "fp8 float8_e4m3fn"},
                              {DType::i8, DTypeCode::integer, "i8", "int8"},
                              {DType::boolean, DTypeCode::boolean, "bool", "boolean"},
                              {DType::i16, DTypeCode::integer, "i16", "int16"},
                              {DType::u16, DTypeCode::unsigned_integer, "u16", "uint16"},
                              {DType::u32, DTypeCode::unsigned_integer, "u32", "uint32"},
                              {DType::u64, DTypeCode::unsigned_integer, "u64", "uint64"},
                              {DType::f64, DTypeCode::floating, "f64", "float64 fp64 double"}});

constexpr const DTypeInfo& info_of(DType dtype) { return dtype_table.at(static_cast<std::size_t>(dtype)); }

constexpr bool is_floating(DType dtype) {
  const DTypeCode code = info_of(dtype).code;
  return code == DTypeCode::floating || code == DTypeCode::bfloat || code == DTypeCode::e4m3;
}

/// By its name or an alias, in any letter case.
std::optional<DType> find_dtype(std::string_view name);

/// The same, and it throws unless that is among the `allowed`, if there are any.
DType parse_dtype(std::string_view name, std::span<const DType> allowed = {});

}  // namespace kjit
