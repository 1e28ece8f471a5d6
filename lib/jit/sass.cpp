#include "jit/sass.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/process.hpp"
#include "core/text.hpp"
#include "jit/toolkit.hpp"

namespace kjit::jit {
namespace {

/// The mnemonic in "  /*0040*/  @!P0 LDG.E.128 R4, [R2] ;", or nothing for a line that is no instruction.
std::string_view mnemonic_in(std::string_view line) {
  line = trim(line);
  const auto address_end = line.find("*/");
  if (!line.starts_with("/*") || address_end == std::string_view::npos) return {};
  line = trim(line.substr(address_end + 2));
  if (line.starts_with('@')) line = trim(line.substr(std::min(line.find(' '), line.size())));
  if (line.empty() || line[0] < 'A' || line[0] > 'Z') return {};
  return line.substr(0, line.find_first_of(" ;"));
}

}  // namespace

std::string disassemble(const std::vector<std::string_view>& cubins) {
  const fs::path program = find_nvdisasm();
  std::string sass;
  for (const std::string_view cubin : cubins) {
    const ProcessResult result = Process{{program, "--print-code", "/proc/self/fd/0"}, cubin}.wait();
    if (result.status != 0) {
      fail<Unavailable>("{} failed, perhaps because it is older than NVRTC: {}", program.native(),
                        trim(result.errors));
    }
    sass += result.output;
  }
  return sass;
}

std::map<std::string, int> count_mnemonics(std::string_view sass) {
  std::map<std::string, int> counts;
  for (const std::string_view line : split(sass, '\n')) {
    if (const auto mnemonic = mnemonic_in(line); !mnemonic.empty()) ++counts[std::string{mnemonic}];
  }
  return counts;
}

bool is_tensor_core(std::string_view mnemonic) {
  // The opcode alone decides: HFMA2.MMA is plain half arithmetic.
  return mnemonic.substr(0, mnemonic.find('.')).ends_with("MMA");
}

bool mnemonic_matches(std::string_view mnemonic, std::string_view pattern) {
  const std::string have_text = lowercase(mnemonic);
  const std::string want_text = lowercase(trim(pattern));
  const auto have = split(have_text, '.');
  const auto want = split(want_text, '.');
  if (have.empty() || want.empty() || have[0] != want[0]) return false;

  auto next = have.begin();
  for (const std::string_view part : want) {
    next = std::find(next, have.end(), part);
    if (next == have.end()) return false;
    ++next;
  }
  return true;
}

}  // namespace kjit::jit
