// Tunes a user's own program.

#include <algorithm>

#include <kjit/registry/tune.hpp>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/parallel.hpp"
#include "registry/timing.hpp"
#include "registry/tuner.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit {
namespace {

Program with_config(Program program, const Config& more) {
  for (const auto& [name, declaration] : detail::Access::state(more))
    detail::Access::state_to_change(program.config)[name] = declaration;
  return program;
}

/// Any edit of the source, a header or a candidate gives another.
std::string id_of(const std::vector<Program>& programs, const std::string& problem, Arch arch) {
  Hasher hasher;
  hasher.add(problem);
  for (const Program& program : programs) hasher.add(jit::make_unit(program, arch).kernel_hash());
  return fmt::format("program-{:.16}", hasher.hex());
}

std::optional<std::size_t> stored_choice(const Compiler& compiler, const std::string& id, std::size_t count) {
  const std::optional<Json> tuning = state_of(compiler).tunings.find(id);
  for (std::size_t i = 0; tuning && i < count; ++i) {
    if (*tuning == Json{Json::Object{{"config", i}}}) return i;
  }
  return std::nullopt;
}

void try_out(const Context& context, const Module& module, std::size_t config, const ProgramTrial& trial,
             TuneCandidate& candidate) {
  const Stream stream{context};
  const auto launch = [&] { trial.launch(module, config, stream); };
  bool ran = false;
  const bool passed = trial.check([&] {
    context.synchronize();  // the check may have set its tensors on any stream
    launch();
    stream.synchronize();
    ran = true;
  });
  if (!ran) fail<Error>("check: it must call the function that it is given, which runs the candidate");
  if (!passed) fail("it fails the check");
  candidate.score = registry::time_captured(context, stream, launch);
  candidate.microseconds = {candidate.score};
}

}  // namespace

TunedProgram tune(const Compiler& compiler, const Program& program, const ProgramTrial& trial) {
  if (trial.configs.empty()) fail("configs: expected at least one");
  if (!trial.launch || !trial.check) fail("{} is missing", trial.launch ? "check" : "launch");
  std::vector<Program> programs;
  programs.reserve(trial.configs.size());
  for (const Config& config : trial.configs) programs.push_back(with_config(program, config));
  const std::string id = id_of(programs, trial.problem, compiler.arch());
  if (const auto stored = trial.again ? std::nullopt : stored_choice(compiler, id, programs.size()))
    return {*stored, compiler.compile(programs[*stored])};

  const Context context = context_of(compiler, "tuning");
  std::vector<TuneCandidate> candidates(programs.size());
  std::vector<std::optional<Module>> modules(programs.size());
  const auto rejecting = [&](std::size_t i, const auto& attempt) {
    try {
      attempt();
    } catch (const CompileError& error) {
      candidates[i].rejection = error.what();
    } catch (const InvalidArgument& error) {
      candidates[i].rejection = error.what();
    }
  };
  parallel_for(programs.size(),
               [&](std::size_t i) { rejecting(i, [&] { modules[i] = compiler.compile(programs[i]); }); });
  for (std::size_t i = 0; i < programs.size(); ++i) {
    candidates[i].tuning = Json{Json::Object{{"config", i}}}.dump();
    if (modules[i]) rejecting(i, [&] { try_out(context, *modules[i], i, trial, candidates[i]); });
  }

  const auto best = std::ranges::min_element(candidates, {}, registry::rank_of);
  if (!best->rejection.empty())
    fail<Error>("{}: no config passes; the first: {}", program.name, best->rejection);
  const auto index = static_cast<std::size_t>(best - candidates.begin());
  state_of(compiler).tunings.save(id, {{"program", program.name},
                                       {"problem", trial.problem},
                                       {"tuning", Json::parse(best->tuning)},
                                       {"microseconds", Json::Array{best->score}}});
  return {index, *modules[index], std::move(candidates)};
}

}  // namespace kjit
