#include "support/faults.hpp"

#include "jit/embedded.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::test {

Compiler faulty_compiler(const Context& context, const Fault& fault, std::optional<Arch> older) {
  const std::string name = "kjit/" + fault.file;
  std::string text = jit::embedded_program(name, {}).source;
  REQUIRE(occurrences(text, fault.right) == 1);
  text.replace(text.find(fault.right), fault.right.size(), fault.wrong);
  Compiler compiler = older ? compiler_for_older(*older, context) : Compiler{context};
  state_of(compiler).rewrite = [name, text](Program program) {
    (program.name == name ? program.source : program.headers[name]) = text;
    return program;
  };
  return compiler;
}

}  // namespace kjit::test
