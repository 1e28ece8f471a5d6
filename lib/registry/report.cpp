#include "registry/report.hpp"

#include <cmath>

#include <kjit/core/version.hpp>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "driver/api.hpp"

namespace kjit::registry {
namespace {

using Object = Json::Object;

Json finite_or_null(double value) { return std::isfinite(value) ? Json{value} : Json{}; }

Json hardware(const Evidence& evidence) {
  if (!evidence.gpu) return {};
  int driver = 0;
  driver::api().DriverGetVersion(&driver);
  return Object{{"gpu", evidence.gpu->name},
                {"compute_capability", evidence.gpu->compute_capability},
                {"multiprocessors", evidence.gpu->multiprocessors},
                {"memory_bytes", evidence.gpu->memory_bytes},
                {"driver_cuda", fmt::format("{}.{}", driver / 1000, driver % 1000 / 10)}};
}

/// The PTX names the compiler that made it, which for a bundle need not be the one here.
Json toolchain(const Evidence& evidence) {
  Json nvrtc;
  const std::string_view ptx = evidence.binary ? std::string_view{evidence.binary->ptx()} : "";
  if (const auto start = ptx.find("release "); start != std::string_view::npos)
    nvrtc = ptx.substr(start, ptx.find('\n', start) - start);
  return Object{{"kjit", version()}, {"nvrtc", nvrtc}, {"arch", to_string(evidence.arch)}};
}

Json compile_status(const Evidence& evidence) {
  if (!evidence.binary) return Object{{"status", "failed"}, {"reason", evidence.why_no_binary}};
  return Object{
      {"status", "ok"}, {"key", evidence.binary->key()}, {"origin", to_string(evidence.binary->origin())}};
}

Json run_status(const Evidence& evidence) {
  if (evidence.run) return Object{{"status", "ok"}, {"sizes", to_json(evidence.sizes)}};
  return Object{{"status", evidence.run_attempted ? "failed" : "not_run"}, {"reason", evidence.why_no_run}};
}

Json error(const Measurements& run) {
  return Object{{"passed", run.parity.passed()},
                {"largest_absolute", finite_or_null(run.parity.largest_error)},
                {"largest_share_of_tolerance", finite_or_null(run.parity.worst)}};
}

Json speed(const Measurements& run) {
  const auto rate = [&](double work) { return finite_or_null(work / run.microseconds / 1e6); };
  return Object{{"reference", run.reference},
                {"reference_microseconds", run.reference_microseconds},
                {"tuned_microseconds", run.microseconds},
                {"ratio", finite_or_null(run.speedup())},
                {"actual_tops", rate(run.work.flops)},
                {"dense_equivalent_tops", rate(run.work.flops + run.work.skipped_flops)},
                {"terabytes_per_second", rate(run.work.bytes)}};
}

Json sass(const Evidence& evidence) {
  if (!evidence.mma) return Object{{"status", "not_read"}, {"reason", evidence.why_no_sass}};
  return Object{{"status", "ok"}, {"mma", Object{evidence.mma->begin(), evidence.mma->end()}}};
}

/// Keeps any text within one table cell, and as text.
std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    if (std::string_view{"\\`*_[]<>|&~$"}.find(letter) != std::string_view::npos) safe += '\\';
    safe += letter == '\n' || letter == '\r' ? ' ' : letter;
  }
  return safe;
}

std::string cell(const Json& value) {
  if (value.is_string()) return escaped(value.string());
  if (value.is_real()) return fmt::format("{:.4g}", value.number());
  return value.is_null() ? "none" : escaped(value.dump());
}

}  // namespace

Json report_json(const Evidence& evidence) {
  Json::Array claims;
  for (const auto& [id, text, allowed, reason] : judge_claims(evidence))
    claims.emplace_back(Object{{"id", id}, {"claim", text}, {"allowed", allowed}, {"reason", reason}});
  return Object{{"format", "kjit-report"},
                {"version", 1},
                {"spec", evidence.spec},
                {"hardware", hardware(evidence)},
                {"toolchain", toolchain(evidence)},
                {"compile", compile_status(evidence)},
                {"run", run_status(evidence)},
                {"error", evidence.run ? error(*evidence.run) : Json{}},
                {"speed", evidence.run ? speed(*evidence.run) : Json{}},
                {"sass", sass(evidence)},
                {"claims", claims}};
}

std::string report_markdown(const Evidence& evidence) {
  const Json report = report_json(evidence);
  std::string page = fmt::format("# Evidence for {} on {}\n\nA kjit report, version {}.\n\n## claims\n\n",
                                 cell(evidence.spec.at("op")), escaped(to_string(evidence.arch)),
                                 cell(report.at("version")));
  page += "| Claim | Verdict | Why |\n|---|---|---|\n";
  for (const Claim& claim : judge_claims(evidence))
    page += fmt::format("| {} | {} | {} |\n", claim.text, claim.allowed ? "allowed" : "refused",
                        escaped(claim.reason));
  for (const char* section : {"spec", "hardware", "toolchain", "compile", "run", "error", "speed", "sass"}) {
    const Json& members = report.at(section);
    page += fmt::format("\n## {}\n\n{}", section,
                        members.is_null() ? "None.\n" : "| Field | Value |\n|---|---|\n");
    if (members.is_null()) continue;
    for (const auto& [key, value] : members.object())
      page += fmt::format("| `{}` | {} |\n", key, cell(value));
  }
  return page;
}

}  // namespace kjit::registry
