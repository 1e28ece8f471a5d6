#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kjit::jit {

std::string disassemble(const std::vector<std::string_view>& cubins);

/// How often each instruction appears, by its full mnemonic: "HMMA.16816.F32.BF16".
std::map<std::string, int> count_mnemonics(std::string_view sass);

bool is_tensor_core(std::string_view mnemonic);

/// Whether `mnemonic` has the opcode of `pattern` and its other parts in order. Parts are what dots separate,
/// and only whole ones match: "IMMA.SP" and "IMMA.S8" match "IMMA.SP.16864.S8.S8"; "IMMA.S" and "MMA" do not.
bool mnemonic_matches(std::string_view mnemonic, std::string_view pattern);

}  // namespace kjit::jit
