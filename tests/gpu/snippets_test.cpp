#include "ops/attention/decode_attention.hpp"
#include "ops/attention/prefill_attention.hpp"
#include "registry/parity.hpp"
#include "support/faults.hpp"
#include "support/gpu.hpp"

namespace kjit::test {
namespace {

using enum DType;

struct Place {
  int sequence;
  int head;
  int query;
  int key;
};

/// Snippets, and the same on the host in float64.
struct Variant {
  TensorTypes inputs;
  std::string score;
  std::string mask;
  std::function<double(const Values&, double score, Place)> exact_score;
  std::function<bool(const Values&, Place)> exact_mask;
  bool causal = true;
  bool sinks = false;
};

/// Past a stem of 100 keys, each draft follows one of the four before it.
bool follows(const Values& inputs, Place at) {
  const std::vector<double>& skip = inputs.at("skip");
  for (int node = at.query; at.key >= 100 && node >= 100; node -= 1 + static_cast<int>(skip[node]) % 4) {
    if (node == at.key) return true;
  }
  return at.key < 100;
}

std::vector<Variant> variants() {
  return {{.inputs = {{"slope", f32}},
           .score = "score - slope[head] * (query - key)",
           .exact_score = [](const Values& in, double score,
                             Place at) { return score + in.at("slope")[at.head] * (at.key - at.query); }},
          {.inputs = {{"document", i32}},
           .mask = "document[query] == document[key]",
           .exact_mask = [](const Values& in,
                            Place at) { return in.at("document")[at.query] == in.at("document")[at.key]; }},
          {.inputs = {{"prefix", i64}},
           .mask = "key < 9 * prefix[7 * sequence] || key <= query",
           .exact_mask =
               [](const Values& in, Place at) {
                 return at.key <= std::max<double>(at.query, 9 * in.at("prefix")[7UL * at.sequence] - 1);
               },
           .causal = false},
          {.inputs = {{"skip", u8}},
           .mask = "while (key >= 100 && query > key) query -= 1 + skip[query] % 4;\nreturn key < 100 || key "
                   "== query;",
           .exact_mask = follows},
          {.sinks = true},
          {.score = "score + (3 - head) * (2 * key - query + sequence) / 64.0f",
           .exact_score =
               [](const Values& /*in*/, double score, Place at) {
                 return score + (3 - at.head) * (2 * at.key - at.query + at.sequence) / 64.0;
               },
           .causal = false},
          // Some heads see nothing, and a call outside the sizes would trap.
          {.inputs = {{"bias", bf16}},
           .score = "if (sequence > 4 || head > 5 || query < 0 || key >= 890) __trap();\nreturn score + "
                    "bias(head, key);",
           .mask = "if (sequence > 4 || head > 5 || query >= 890 || key >= 890) __trap();\nreturn key / 150 "
                   "% 3 == head;",
           .exact_score = [](const Values& in, double score,
                             Place at) { return score + in.at("bias")[67 * at.head + at.key]; },
           .exact_mask = [](const Values& /*in*/, Place at) { return at.key / 150 % 3 == at.head; }}};
}

ops::RunSnippet on_host(const Variant& variant, const Values& inputs) {
  return [&](std::string_view snippet, std::span<const double> arguments, int each) {
    std::vector<double> results;
    for (std::size_t i = 0; i < arguments.size(); i += each) {
      const auto index = [&](int from_end) { return static_cast<int>(arguments[i + each - from_end]); };
      const Place at{index(4), index(3), index(2), index(1)};
      results.push_back(snippet == "Mask" ? variant.exact_mask(inputs, at)
                                          : variant.exact_score(inputs, arguments[i], at));
    }
    return results;
  };
}

struct Case {
  Variant variant;
  registry::AnySpec spec;
  ops::Sizes sizes;
};

std::vector<Case> attention_cases() {
  std::vector<Case> cases;
  for (const Variant& variant : variants()) {
    const auto add = [&](auto spec, const ops::Sizes& sizes) {
      spec.query_heads = 6;
      spec.kv_heads = 2;
      spec.head_dim = spec.page_size > 0 ? 128 : 64;
      spec.sinks = variant.sinks;
      spec.inputs = variant.inputs;
      spec.score = variant.score;
      spec.mask = variant.mask;
      cases.push_back({variant, registry::AnySpec{ops::spec_to_json(spec)}, sizes});
    };
    add(PrefillAttentionSpec{.page_size = 16, .causal = variant.causal},
        {{"tokens", 190}, {"cached", 700}, {"batch", 4}});
    add(PrefillAttentionSpec{.causal = variant.causal}, {{"tokens", 333}, {"cached", 557}, {"batch", 0}});
    add(DecodeAttentionSpec{.page_size = 16}, {{"batch", 5}, {"keys", 890}, {"ragged", 1}});
    add(DecodeAttentionSpec{}, {{"batch", 2}, {"keys", 890}, {"ragged", 0}});
  }
  return cases;
}

void check_attention(const Gpu& gpu) {
  const std::vector<Case> cases = attention_cases();
  parallel_for(cases.size(), [&](std::size_t i) {
    const Case& own = cases[i];
    const registry::SharedOp op = own.spec.compile(gpu.compiler);
    for (const registry::Layout layout : {registry::Layout::dense, registry::Layout::padded}) {
      const Parity parity =
          registry::check_parity(gpu.context, *op, own.sizes, layout,
                                 [&](const Values& inputs) { return on_host(own.variant, inputs); });
      CHECK_MESSAGE(parity.passed(), own.spec.label(), ": ", parity.report());
    }
  });
}

ops::Sample<Json> sample(std::string_view spec, ops::Sizes sizes) {
  return {Json::parse(spec), std::move(sizes)};
}

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "snippets: attention matches float64 that runs no snippet") { check_attention(*this); }

TEST_CASE_FIXTURE(Gpu, "snippets: attention's sm_80 code matches too") {
  use_sm_80();
  check_attention(*this);
}

TEST_CASE_FIXTURE(Gpu, "snippets: they go with attention's other fields") {
  std::vector<ops::Sample<Json>> samples;
  for (const std::string_view fields :
       {R"("head_dim": 72, "page_size": 2, "window": 300, "soft_cap": 4, "cache_dtype": "e4m3")",
        R"("head_dim": 256, "page_size": 64, "first_key": 21, "batch_invariant": true)"}) {
    const auto spec = [&](std::string_view op) {
      return fmt::format(
          R"json({{"op": "{}_attention", "query_heads": 4, "kv_heads": 2, {}, "sinks": true, "inputs": {{"kept": "bool", "slope": "f16"}},
        "score": "score - slope[head] * (query - key)", "mask": "kept[key / 40]"}})json",
          op, fields);
    };
    samples.push_back(sample(spec("prefill"), {{"tokens", 70}, {"cached", 2200}, {"batch", 3}}));
    samples.push_back(sample(spec("decode"), {{"batch", 7}, {"keys", 2500}, {"ragged", 0}}));
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "snippets: every kernel of the products runs its epilogue inside y") {
  std::vector<ops::Sample<Json>> samples;
  const auto add = [&](std::string_view op, std::string_view fields, int features, std::string_view value,
                       std::initializer_list<int> all_rows) {
    for (const int rows : all_rows) {
      samples.push_back(
          sample(fmt::format(R"json({{"op": "{}", {}, "inputs": {{"shift": "f32", "rows": "i32"}},
        "epilogue": "if (row < 0 || row >= {} || column >= {}) __trap(); return fmaxf({} - shift[column], rows[row]);"}})json",
                             op, fields, std::ranges::max(all_rows), features, value),
                 {{op == "experts" ? "tokens" : "rows", rows}}));
    }
  };
  add("linear", R"("in_features": 2048, "out_features": 72, "bias": true)", 72, "9 * value", {1, 61});
  add("linear", R"("in_features": 64, "out_features": 2056, "dtype": "f16", "residual": true)", 2056,
      "gate * up", {30, 2500});
  add("quant_linear",
      R"("in_features": 128, "out_features": 67, "bits": 8, "group_size": 0, "activation": "int8")", 67,
      "9 * value", {3, 301});
  add("quant_linear",
      R"("in_features": 256, "out_features": 272, "bits": 8, "fp8": true, "activation": "fp8", "geglu": true,
  "tuning": {"tile_features": 256})",
      272, "9 * value", {2100});
  add("quant_linear", R"("in_features": 128, "out_features": 40, "bits": 4, "tensor_cores": false)", 40,
      "gate * up", {11});
  add("experts", R"("experts": 5, "top_k": 2, "hidden": 64, "intermediate": 96, "bits": 4, "group_size": 32)",
      96, "(value + expert)", {1, 9, 300});
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "snippets: rowwise matches at any width") {
  std::vector<ops::Sample<Json>> samples;
  for (const int width : {1, 7, 8, 264, 1001, 8192, 20000, 131072}) {
    samples.push_back(sample(
        fmt::format(
            R"json({{"op": "rowwise", "width": {}, "inputs": {{"x": "f16", "z": "f32"}}, "outputs": {{"range": "f32"}},
      "body": "if (column >= width) __trap(); range = row_max(x) - row_min(x); return z * row_sum(x * (z - row_mean(z))) + row;"}})json",
            width),
        {{"rows", width < 1000 ? 70 : 2}}));
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "a check catches one wrong element of a snippet's op") {
  const auto check = [&](std::string_view spec, const Fault& fault) {
    const registry::SharedOp op =
        registry::AnySpec{Json::parse(spec)}.compile(faulty_compiler(context, fault));
    return registry::check_parity(context, *op, op->type().check_sizes, registry::Layout::dense);
  };
  const Parity product = check(
      R"json({"op": "linear", "in_features": 64, "out_features": 64, "epilogue": "gelu(value) + 1"})json",
      {"matrix/features.cuh", "    return values;",
       "if (y_row == 5 && feature_ == 8) values[1] *= 1.02F;\nreturn values;"});
  CHECK_CONTAINS(product.failure, "y[329] is");
  CHECK(product.wrong == 1);

  const Parity rows =
      check(R"json({"op": "rowwise", "width": 64, "inputs": {"x": "bf16"}, "body": "x / row_max(x)"})json",
            {"rowwise/rowwise.cuh", "    return values;",
             "if (wanted == 1 && row_ == 2 && first == 8) values[0] *= 1.02F;\nreturn values;"});
  CHECK_CONTAINS(rows.failure, "y[136] is");
  CHECK(rows.wrong == 1);

  // One score of all, which moves one head of one token.
  const Parity scores = check(
      R"json({"op": "prefill_attention", "query_heads": 2, "kv_heads": 1, "head_dim": 64, "score": "score / 4 - abs(query - key) / 8.f"})json",
      {"attention/prefill_scores.cuh", "score = Config::Score::apply(",
       "score = (places_[row].head == 1 && places_[row].query == 50 && key == 49) + Config::Score::apply("});
  CHECK_CONTAINS(scores.failure, "output[7");
  CHECK(scores.wrong <= 64);
}

TEST_SUITE_END();

}  // namespace kjit::test
