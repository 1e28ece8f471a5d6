#include "models/megakernel_plan.hpp"
#include "support/model_configs.hpp"
#include "support/support.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("compile");

TEST_CASE("the megakernel compiles for each shape with no spills") {
  std::vector<Program> programs;
  for (const std::string_view text : {qwen3_5_0_8b_config, qwen3_5_4b_config, llama_1b_config})
    programs.push_back(models::MegakernelPlan{parse_config(text), Arch::sm_90a, 132}.program);
  for (const std::string& text : small_configs())
    programs.push_back(models::MegakernelPlan{parse_config(text), Arch::sm_90a, 82}.program);
  for (const Module& module : Compiler{Arch::sm_90a}.compile_all(programs)) {
    const Binary& binary = module.binary();
    INFO(binary.log());
    CHECK(binary.log().find("warning") == std::string::npos);
    CHECK(binary.kernels()[0].spill_bytes + binary.kernels()[0].stack_bytes == 0);
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
