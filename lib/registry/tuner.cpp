#include "registry/tuner.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "registry/any_spec.hpp"
#include "registry/parity.hpp"
#include "registry/timing.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit {
namespace registry {
namespace {

std::vector<ops::Sizes> sizes_for(const OpType& type, const TuneOptions& options) {
  if (options.sizes.empty()) return type.bench_sizes;
  std::vector<ops::Sizes> sizes;
  sizes.reserve(options.sizes.size());
  for (const auto& chosen : options.sizes)
    sizes.push_back(override_sizes(type, type.bench_sizes.at(0), chosen));
  return sizes;
}

/// The spec as given, then with the default and with each candidate that is possible for it.
std::vector<AnySpec> distinct_plans(const AnySpec& spec, Arch arch) {
  std::vector<AnySpec> plans{AnySpec{spec.plan(arch)}};
  std::vector<Json> tunings = spec.type().candidates();
  tunings.emplace(tunings.begin());
  for (const Json& tuning : tunings) {
    try {
      const Json plan = spec.with_tuning(tuning).plan(arch);
      if (std::ranges::find(plans, plan, &AnySpec::json) == plans.end()) plans.emplace_back(plan);
    } catch (const InvalidArgument& impossible) {
      log::debug("{}", impossible.what());
    }
  }
  return plans;
}

double geometric_mean(const std::vector<double>& values) {
  double logs = 0;
  for (const double value : values) logs += std::log(value);
  return std::exp(logs / static_cast<double>(values.size()));
}

}  // namespace

std::vector<TuneCandidate> race(const Context& context, const std::vector<SharedOp>& ops,
                                const TuneOptions& options) {
  const OpType& type = ops.at(0)->type();
  const std::vector<ops::Sizes> sizes = sizes_for(type, options);
  std::size_t done = 0;
  const auto advance = [&] {
    if (options.progress) options.progress(++done, ops.size() * (1 + sizes.size()));
  };

  std::vector<TuneCandidate> candidates;
  for (const SharedOp& op : ops) {
    candidates.push_back({.tuning = op->spec().at("tuning").dump(),
                          .rejection = check_parity(context, *op, type.check_sizes).failure});
    advance();
  }
  for (const ops::Sizes& size : sizes) {
    const Workload workload{context, *ops[0], size};
    for (std::size_t i = 0; i < ops.size(); ++i) {
      TuneCandidate& candidate = candidates[i];
      if (candidate.rejection.empty()) {
        candidate.microseconds.push_back(workload.microseconds(*ops[i]));
        candidate.score = geometric_mean(candidate.microseconds);
      }
      advance();
    }
  }
  return candidates;
}

Json to_json(const TuneCandidate& candidate) {
  return Json::Object{
      {"tuning", Json::parse(candidate.tuning)},
      {"microseconds", Json::Array(candidate.microseconds.begin(), candidate.microseconds.end())},
      {"score", candidate.score},
      {"rejection", candidate.rejection}};
}

Json to_json(const TuneResult& result) {
  Json::Array candidates;
  for (const TuneCandidate& candidate : result.candidates) candidates.push_back(to_json(candidate));
  return Json::Object{{"candidates", std::move(candidates)},
                      {"initial", to_json(result.initial)},
                      {"stored_in", result.stored_in.native()}};
}

}  // namespace registry

TuneResult tune(const Context& context, std::string_view spec_json, const TuneOptions& options) {
  using namespace registry;
  const AnySpec spec{Json::parse(spec_json)};
  Json::Array sizes;
  for (const ops::Sizes& size : sizes_for(spec.type(), options)) sizes.push_back(registry::to_json(size));

  CompilerOptions compiler_options = options.compiler;
  compiler_options.record = "";  // candidates are not specs that the process used
  const Compiler compiler{context, compiler_options};
  const auto compiled = compile_all(compiler, distinct_plans(spec, compiler.arch()));

  TuneResult result{race(context, compiled, options)};
  result.initial = result.candidates[0];
  std::ranges::stable_sort(result.candidates, {}, rank_of);
  const TuneCandidate& best = result.candidates[0];
  if (!best.rejection.empty())
    fail<Error>("{}: no candidate passes parity: {}", spec.label(), best.rejection);
  if (options.store) {
    result.stored_in = state_of(compiler).tunings.save(
        compiled[0]->spec_id(), {{"spec", spec.with_tuning({}).json()},
                                 {"tuning", Json::parse(best.tuning)},
                                 {"sizes", std::move(sizes)},
                                 {"microseconds", registry::to_json(best).at("microseconds")}});
  }
  return result;
}

}  // namespace kjit
