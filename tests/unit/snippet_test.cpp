#include "ops/attention/prefill_attention.hpp"
#include "ops/matrix/linear.hpp"
#include "ops/rowwise/rowwise.hpp"
#include "ops/spec_json.hpp"
#include "support/bind.hpp"

namespace kjit::test {
namespace {

using enum DType;

Binary compiled(std::string body, TensorTypes inputs = {{"x", f32}}) {
  return Rowwise::compile(Compiler{Arch::sm_80},
                          {.width = 64, .inputs = std::move(inputs), .body = std::move(body)})
      .binary();
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a snippet is an expression or statements, however it is typed") {
  for (const std::string body :
       {"x", "x;", "return x", "float{x}", "x // a comment }", "[&] { return x; }()",
        "if (x > 0) { return x; } else { return 0; }", "/* ; */ x * 1'000",
        "float t = 0;\n#pragma unroll\nfor (int i = 0; i < 2; ++i) t += x;\nreturn t;",
        "x > 0 ? x : -INFINITY"}) {
    INFO(body);
    CHECK(compiled(body).log().find("warning") == std::string::npos);
  }
  CHECK(compiled("\xEF\xBB\xBF"
                 "float t = x;\r\nreturn t;\r\n")
            .key() == compiled("float t = x;\nreturn t;").key());
}

TEST_CASE("an error in a snippet names its field and its own line") {
  CHECK_ERROR(CompileError, "body(3): error: identifier \"z\"", compiled("\nfloat t = x;\nreturn z;"));
  CHECK_ERROR(CompileError, "body(1): error", compiled("x +"));
  CHECK_ERROR(CompileError, "body(2): error: missing return", compiled("float t = x;\nif (t > 0) return t;"));
  CHECK_ERROR(CompileError, "body(2): error: \"}\" closes nothing", compiled("return x;\n} float other() {"));
  CHECK_ERROR(CompileError, "body(1): error: \"(\" is never closed", compiled("expf(x"));
  CHECK_ERROR(CompileError, "never closed", compiled("x /* y"));
  CHECK_ERROR(CompileError, "only #pragma", compiled("#include <cmath>\nx"));
  CHECK_ERROR(CompileError, "must be an integer", compiled("x[0.5f]"));
  const Compiler compiler{Arch::sm_80};
  CHECK_ERROR(CompileError, "mask(1): error: identifier \"window\"",
              DecodeAttention::compile(
                  compiler, {.query_heads = 1, .kv_heads = 1, .head_dim = 8, .mask = "key < window"}));
  CHECK_ERROR(CompileError, "epilogue(1): error: identifier \"expert\"",
              Linear::compile(compiler, {.in_features = 8, .out_features = 8, .epilogue = "value + expert"}));
}

TEST_CASE("a snippet's tensors have names of their own, and a use") {
  CHECK_ERROR(InvalidArgument, "is not a C++ identifier", compiled("1", {{"a; int b", f32}}));
  CHECK_ERROR(InvalidArgument, "\"y\" is the op's own", compiled("y", {{"y", f32}}));
  CHECK_ERROR(InvalidArgument, "\"row\" is the op's own", compiled("row", {{"row", f32}}));
  CHECK_ERROR(InvalidArgument, "no snippet uses \"x\"", compiled("1 // x"));
  CHECK_ERROR(InvalidArgument, "x, which is not indexed", compiled("x", {{"x", i32}}));
  CHECK_ERROR(InvalidArgument, "body: it may have 64", compiled("x" + std::string(1 << 16, ' ')));
}

TEST_CASE("a reduction that some elements would skip is refused") {
  for (const std::string body : {"column == 0 ? row_sum(x) : 0", "if (x > 0) return 0; return row_sum(x);",
                                 "if (x > 0) { return 0; } return row_sum(x);",
                                 "for (int i = 0; i < 2; ++i) x += row_sum(x); return x;",
                                 "if (x > 0) { x = row_max(x); } return x;", "x > 0 && row_min(x) > 0"}) {
    INFO(body);
    CHECK_ERROR(CompileError, "every element must reach", compiled(body));
  }
  const auto order = [](const char* body) { return ops::RowBody{{.body = body}}.reductions; };
  using enum device::Reduction;
  CHECK(order("if (x < 0) { x = 0; } return (x > 1 ? 1 : 2) * row_sum(x - row_max(x));") ==
        std::vector{max, sum});
  CHECK(order("if (row_min(x) < 0) x = 1; return row_mean(x);") == std::vector{min, mean});
}

TEST_CASE("a call's own tensors are checked") {
  const LinearSpec spec{
      .in_features = 8, .out_features = 16, .inputs = {{"shift", f32}}, .epilogue = "value - shift[column]"};
  const auto bind_with = [&](const NamedInputs& inputs) {
    return test::bind(
        spec, {.x = tensor({2, 8}), .weight = tensor({16, 8}), .y = tensor({2, 16}), .inputs = inputs});
  };
  const TensorView shift = tensor({16}, f32);
  CHECK(bind_with({{"shift", shift}}).params.output.inputs.of[0].last == 15);
  CHECK_ERROR(InvalidArgument, "shift is missing", bind_with({}));
  CHECK_ERROR(InvalidArgument, "does not declare", bind_with({{"shift", shift}, {"other", shift}}));
  CHECK_ERROR(InvalidArgument, "shift: expected dtype f32, got bf16", bind_with({{"shift", tensor({16})}}));
  CHECK_ERROR(InvalidArgument, "contiguous", bind_with({{"shift", tensor({4, 4}, f32).transpose(0, 1)}}));
  CHECK_ERROR(InvalidArgument, "shift[column] needs 16 elements, got 15",
              bind_with({{"shift", tensor({15}, f32)}}));
}

TEST_CASE("a spec with snippets goes through JSON") {
  const PrefillAttentionSpec plain{.query_heads = 2, .kv_heads = 1, .head_dim = 8};
  PrefillAttentionSpec masked = plain;
  masked.inputs = {{"Kept", boolean}};
  masked.mask = "Kept[key] // \"quoted\"";
  const auto back = ops::spec_from_json<PrefillAttentionSpec>(Json::parse(to_json(masked)));
  CHECK((back.inputs == masked.inputs && back.mask == masked.mask));
  CHECK(ops::spec_id(masked) != ops::spec_id(plain));
  CHECK(ops::Definition<LinearSpec>::plan({.in_features = 8, .out_features = 8, .epilogue = "gate * up"},
                                          Arch::sm_80)
            .spec.swiglu);
}

TEST_SUITE_END();

}  // namespace kjit::test
