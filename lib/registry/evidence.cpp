#include "registry/evidence.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/sass.hpp"
#include "registry/timing.hpp"

namespace kjit::registry {
namespace {

/// Gives the message of a failure. Bad input is the caller's to hear of.
std::string failure_of(const std::function<void()>& step) {
  try {
    step();
  } catch (const InvalidArgument&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

/// Allowed if a tensor core mnemonic has this part; any will do for an empty one.
Claim instruction_claim(const Evidence& evidence, Claim claim, std::string_view part,
                        std::string_view if_absent) {
  if (!evidence.mma) return {claim.id, claim.text, false, "the SASS was not read"};
  for (const auto& [mnemonic, count] : *evidence.mma) {
    const auto parts = split(mnemonic, '.');
    if (part.empty() || std::ranges::find(parts, part) != parts.end())
      return {claim.id, claim.text, true, "the SASS has " + mnemonic};
  }
  return {claim.id, claim.text, false, std::string{if_absent}};
}

std::vector<Claim> run_claims(const Evidence& evidence) {
  Claim parity{"parity", "Matches float64", false, "there was no GPU run: " + evidence.why_no_run};
  Claim speed{"speedup", "Faster than its reference", false, parity.reason};
  if (const auto& run = evidence.run; run && run->parity.passed()) {
    parity.allowed = true;
    parity.reason = fmt::format("the worst error is {:.2f} of its tolerance", run->parity.worst);
    speed.allowed = run->speedup() > 1;
    speed.reason = fmt::format("{:.4g} times the speed of {}", run->speedup(), run->reference);
  } else if (run) {
    parity.reason = run->parity.failure;
    speed.reason = "the result is wrong";
  }
  return {parity, speed};
}

}  // namespace

Measurements measure(const Context& gpu, const Compiler& compiler, const AnyOp& op, const ops::Sizes& sizes) {
  Measurements run{check_parity(gpu, op, sizes), op.problem(sizes, false).work};
  run.microseconds = Workload{gpu, op, sizes}.microseconds(op);
  run.reference = "float64 on the CPU";
  run.reference_microseconds = run.parity.reference_microseconds;
  if (const Json spec = op.plain_spec(); !spec.is_null()) {
    const SharedOp plain = AnySpec{spec}.compile(compiler);
    run.reference = "the plain kernel on CUDA cores";
    run.reference_microseconds = Workload{gpu, *plain, sizes}.microseconds(*plain);
  }
  return run;
}

Evidence gather_evidence(const AnySpec& spec, Arch arch, const CompilerOptions& options,
                         const std::optional<Context>& gpu, const ops::Sizes& sizes) {
  Evidence evidence{spec.plan(arch), arch, sizes};
  if (gpu) evidence.gpu = gpu->device();
  const bool runnable =
      gpu && (gpu->device().arch() == arch || gpu->device().compute_capability == compute_capability(arch));
  CompilerOptions for_gpu = options;
  for_gpu.arch = arch;
  const Compiler compiler = runnable ? Compiler{*gpu, for_gpu} : Compiler{arch, options};

  SharedOp op;
  evidence.why_no_binary = failure_of([&] { op = spec.compile(compiler); });
  if (!op) {
    evidence.why_no_sass = evidence.why_no_run = "the op did not compile";
    return evidence;
  }
  evidence.spec = op->spec();
  evidence.binary = op->binary();
  evidence.why_no_sass = failure_of([&] {
    evidence.mma = jit::count_mnemonics(op->binary().sass());
    std::erase_if(*evidence.mma, [](const auto& item) { return !jit::is_tensor_core(item.first); });
  });

  evidence.run_attempted = runnable;
  evidence.why_no_run = runnable ? failure_of([&] { evidence.run = measure(*gpu, compiler, *op, sizes); })
                        : gpu    ? fmt::format("the GPU is not an {}", to_string(arch))
                                 : "there is no GPU";
  return evidence;
}

std::vector<Claim> judge_claims(const Evidence& evidence) {
  std::vector<Claim> claims = run_claims(evidence);
  const auto add = [&](const Claim& claim, std::string_view part, std::string_view if_absent) {
    claims.push_back(instruction_claim(evidence, claim, part, if_absent));
  };
  add({"tensor_cores", "Tensor cores"}, "", "the SASS has no MMA");
  add({"sparse_tensor_cores", "Sparse tensor cores"}, "SP", "the SASS has no sparse MMA");
  add({"native_int8", "Native INT8"}, "S8", "the SASS has no 8-bit integer MMA");
  claims.push_back({"native_int6", "Native INT6", false, "no GPU has a 6-bit integer MMA"});
  add({"native_int4", "Native INT4"}, "S4",
      evidence.arch >= Arch::sm_90a ? "this target has no 4-bit integer MMA, and emulates it in 8 bits"
                                    : "the SASS has no 4-bit integer MMA");
  return claims;
}

}  // namespace kjit::registry
