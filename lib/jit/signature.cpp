#include "jit/signature.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/text.hpp"
#include "jit/kernel_names.hpp"
#include "jit/tokens.hpp"

namespace kjit::jit {
namespace {

using Words = std::vector<std::string_view>;

constexpr std::size_t longest_declaration = 1 << 14;

/// With no namespace.
constexpr auto spellings = std::to_array<std::pair<DType, std::string_view>>(
    {{DType::bf16, "bf16,__nv_bfloat16,nv_bfloat16,bfloat16_t"},
     {DType::f16, "f16,__half,half,half_t"},
     {DType::f32, "f32,float"},
     {DType::f64, "f64,double"},
     {DType::e4m3, "e4m3,__nv_fp8_e4m3,float_e4m3_t"},
     {DType::boolean, "bool"},
     {DType::i8, "i8,signed char,int8_t"},
     {DType::u8, "u8,unsigned char,uint8_t"},
     {DType::i16, "i16,short,int16_t"},
     {DType::u16, "u16,unsigned short,uint16_t"},
     {DType::i32, "i32,int,int32_t"},
     {DType::u32, "u32,unsigned,unsigned int,uint32_t"},
     {DType::i64, "i64,long,long long,int64_t"},
     {DType::u64, "u64,unsigned long,unsigned long long,uint64_t,size_t"}});

std::optional<DType> dtype_spelt(const Words& words) {
  const std::string name = join(words, " ");
  for (const auto& [dtype, names] : spellings) {
    if (std::ranges::count(split(names, ','), name) > 0) return dtype;
  }
  return std::nullopt;
}

/// The tokens of a kernel's parameters, unless the preprocessor may choose among several lists.
std::optional<Words> only_definition(std::string_view source, std::string_view name) {
  std::optional<Words> found;
  for (auto at = source.find("__global__"); at != std::string_view::npos;
       at = source.find("__global__", at + 1)) {
    const std::string_view rest = source.substr(at, longest_declaration);
    const std::string_view head = rest.substr(0, rest.find('{'));
    if (head.find(name) == std::string_view::npos) continue;
    const Words tokens = tokens_of(head);
    const auto open = static_cast<std::size_t>(std::ranges::find(tokens, name) - tokens.begin() + 1);
    if (open >= tokens.size() || tokens[open] != "(" || closing_of(tokens, open) + 1 != tokens.size())
      continue;
    const Words inside{tokens.begin() + static_cast<std::ptrdiff_t>(open) + 1, tokens.end() - 1};
    if ((found && *found != inside) || std::ranges::count(inside, "#") > 0) return std::nullopt;
    found = inside;
  }
  return found;
}

/// What `using <name> = ...;` gives it, if the source has just one such line.
std::optional<Words> only_alias(std::string_view source, std::string_view name) {
  const std::string start = std::string{"using "}.append(name).append(" =");
  const std::size_t at = source.find(start);
  if (at == std::string_view::npos || source.find(start, at + 1) != std::string_view::npos)
    return std::nullopt;
  const std::string_view rest = source.substr(at + start.size(), longest_declaration);
  return tokens_of(rest.substr(0, rest.find(';')));
}

DeclaredParameter read_parameter(std::string_view source, const Words& tokens, bool named,
                                 int aliases_left = 4) {
  DeclaredParameter parameter;
  Words type;
  int stars = 0;
  for (const std::string_view token : tokens) {
    if (token == "=") break;
    if (token == "*" || token == "[") ++stars;
    if (token == "[") break;
    if (token == "const" && stars == 0) parameter.to_const = true;
    if (token == "::" && !type.empty()) type.pop_back();
    if (std::ranges::count(
            split("const volatile typename restrict __restrict __restrict__ __grid_constant__ * ::", ' '),
            token) == 0)
      type.push_back(token);
  }
  if (named && type.size() > 1 && is_identifier(type.back()) && !dtype_spelt(type)) type.pop_back();
  parameter.dtype = dtype_spelt(type);
  if (parameter.dtype || stars > 0) parameter.pointer = stars > 0;
  const std::optional<Words> meant =
      !parameter.dtype && type.size() == 1 && aliases_left > 0 ? only_alias(source, type[0]) : std::nullopt;
  if (meant) {
    const DeclaredParameter inner = read_parameter(source, *meant, false, aliases_left - 1);
    parameter.dtype = inner.dtype;
    if (stars == 0) parameter = inner;
    if (inner.pointer == true) ++stars;
  }
  if (stars > 1) parameter.dtype.reset();
  return parameter;
}

std::vector<DeclaredParameter> read_parameters(std::string_view source, const Words& tokens, bool named) {
  std::vector<DeclaredParameter> parameters;
  Words own;
  for (int depth = 0; const std::string_view token : tokens) {
    depth += opens(token) || token == "<" ? 1 : closes(token) || token == ">" ? -1 : 0;
    if (depth == 0 && token == ",") {
      parameters.push_back(read_parameter(source, std::exchange(own, {}), named));
    } else {
      own.push_back(token);
    }
  }
  if (!own.empty()) parameters.push_back(read_parameter(source, own, named));
  return parameters;
}

}  // namespace

std::vector<DeclaredParameter> declared_parameters(std::string_view source, const std::string& symbol,
                                                   std::size_t count) {
  std::vector<DeclaredParameter> parameters;
  if (const std::string mangled = readable_parameters(symbol); !mangled.empty()) {
    parameters = read_parameters({}, tokens_of(mangled), false);
  } else if (const std::optional<Words> tokens = only_definition(source, symbol)) {
    parameters = read_parameters(source, *tokens, true);
  }
  return parameters.size() == count ? parameters : std::vector<DeclaredParameter>(count);
}

}  // namespace kjit::jit
