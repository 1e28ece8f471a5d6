#include <array>

#include <kjit/core/version.hpp>
#include <kjit/ops/rms_norm.hpp>

#include "cli/commands.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "driver/api.hpp"
#include "jit/disk_cache.hpp"
#include "jit/nvrtc.hpp"
#include "jit/toolkit.hpp"

namespace kjit::cli {
namespace {

/// `find` describes what it found, or throws with the remedy.
struct Probe {
  std::string_view name;
  std::string (*find)();
  std::string_view needed_for;  // empty if kjit can do nothing without it
};

jit::NvrtcOutput trial_compile(Arch arch) {
  return jit::nvrtc::compile(jit::make_unit({.source = R"(extern "C" __global__ void trial() {})"}, arch));
}

std::string find_nvrtc() {
  trial_compile(Arch::sm_80);
  return fmt::format("{}, build {}, {}", jit::nvrtc::version(), jit::nvrtc::build_id(),
                     jit::nvrtc::path().native());
}

std::string find_disassembler() { return jit::find_nvdisasm(); }

std::string find_gpus() {
  int version = 0;
  driver::api().DriverGetVersion(&version);
  std::vector<std::string> lines{fmt::format("driver for CUDA {}.{}", version / 1000, version % 1000 / 10)};
  for (const Device& device : devices()) {
    lines.push_back(fmt::format("{}: {}, {}, {} multiprocessors, {}", device.ordinal, device.name,
                                to_string(device.arch()), device.multiprocessors,
                                format_bytes(device.memory_bytes)));
  }
  try {
    RmsNorm::compile(Compiler{Context{}}, {.hidden = 128});
  } catch (const DriverError& error) {
    fail<Unavailable>("{}. Update the driver, or use an NVRTC of its major version ({})", error.what(),
                      lines[0]);
  }
  return join(lines, "; ");
}

std::string find_cache() {
  const jit::DiskCache cache{jit::default_cache_dir(), jit::default_cache_bytes()};
  try {
    cache.create();
    const fs::path trial = temporary_name(cache.folder() / "trial");
    write_file_atomically(trial, "trial");
    fs::remove(trial);
  } catch (const FileError& error) {
    fail<Unavailable>("{}. Set KJIT_CACHE_DIR to a writable folder", error.what());
  }
  return fmt::format("{}, {} entries, limit {}", cache.folder().native(), cache.list().size(),
                     format_bytes(cache.max_bytes()));
}

constexpr std::array<Probe, 4> probes{{{"NVRTC", find_nvrtc, ""},
                                       {"nvdisasm", find_disassembler, "reading SASS"},
                                       {"GPU", find_gpus, "running kernels"},
                                       {"cache", find_cache, "keeping kernels between runs"}}};

}  // namespace

Status doctor(const Options& /*options*/) {
  fmt::print("kjit {}\n", version());
  Status status = success;
  for (const auto& [name, find, needed_for] : probes) {
    try {
      fmt::print("ok       {:<10}{}\n", name, find());
    } catch (const Error& error) {
      fmt::print("missing  {:<10}{}{}\n", name, error.what(),
                 needed_for.empty() ? "" : fmt::format(". Needed only for {}", needed_for));
      if (needed_for.empty()) status = failed;
    }
  }
  return status;
}

}  // namespace kjit::cli
