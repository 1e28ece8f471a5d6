#include <iostream>

#include <kjit/kjit.hpp>

int main() {
  const kjit::QkvPostprocessSpec spec{.query_heads = 32, .kv_heads = 8, .head_dim = 128};
  const auto qkv = kjit::QkvPostprocess::compile(kjit::Compiler{kjit::Arch::sm_90a}, spec);
  std::cout << "kjit " << kjit::version() << " compiled " << kjit::to_json(qkv.spec()) << '\n';
  try {
    kjit::write_bundle("unused", {});
  } catch (const kjit::InvalidArgument&) {  // exceptions keep their type across the library's boundary
    return qkv.binary().cubin().empty() ? 1 : 0;
  }
  return 1;
}
