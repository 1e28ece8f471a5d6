// Compiles for a chosen target and looks at the result. It needs no GPU.

#include <iostream>

#include <kjit/kjit.hpp>

int main() try {
  const kjit::Compiler compiler{kjit::Arch::sm_90a};
  const auto qkv =
      kjit::QkvPostprocess::compile(compiler, {.query_heads = 32, .kv_heads = 8, .head_dim = 128});

  const kjit::Binary& binary = qkv.binary();
  std::cout << binary.key() << " from " << to_string(binary.origin()) << '\n';
  for (const kjit::KernelResources& kernel : binary.kernels()) {
    std::cout << kernel.name << ": " << kernel.registers << " registers, " << kernel.spill_bytes
              << " bytes of spills\n";
  }
  std::cout << binary.ptx().size() << " bytes of PTX\n";  // binary.sass() gives the SASS
} catch (const kjit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
