#include "registry/report.hpp"

#include "cli/inputs.hpp"
#include "core/fail.hpp"

namespace kjit::cli {

Status report(const Options& options) {
  std::optional<Context> gpu;
  if (options.device != 0 || !devices().empty()) gpu = chosen_gpu(options);
  const Arch arch = gpu && options.arch.empty() ? gpu->device().arch() : chosen_arch(options);
  std::vector<std::pair<registry::AnySpec, ops::Sizes>> cases;
  for (const registry::AnySpec& spec : chosen_specs(options.specs, arch)) {
    for (const ops::Sizes& sizes : chosen_sizes(options, spec.type(), {spec.type().check_sizes}))
      cases.emplace_back(spec, sizes);
  }
  make_directories(options.out);

  Status status = success;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const auto& [spec, sizes] = cases[i];
    const registry::Evidence evidence =
        registry::gather_evidence(spec, arch, chosen_tuning(options), gpu, sizes);
    const std::string stem =
        fs::path{options.out} / (cases.size() == 1 ? "report" : fmt::format("report-{}", i + 1));
    write_file_atomically(stem + ".json", registry::report_json(evidence).dump(true) + '\n');
    write_file_atomically(stem + ".md", registry::report_markdown(evidence));

    fmt::print("{}: wrote {}.json and .md\n", spec.label(), stem);
    if (!evidence.binary) fmt::print("  {}\n", evidence.why_no_binary);
    for (const registry::Claim& claim : registry::judge_claims(evidence))
      fmt::print("  {}  {}: {}\n", claim.allowed ? "allowed" : "refused", claim.text, claim.reason);
    if (!evidence.sound()) status = failed;
  }
  return status;
}

}  // namespace kjit::cli
