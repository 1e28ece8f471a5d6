#include "core/parallel.hpp"
#include "engine/composed/plan.hpp"
#include "engine/megakernel/plan.hpp"
#include "engine/weight_forms.hpp"
#include "model/drafters/drafter_checkpoint.hpp"
#include "support/model_configs.hpp"
#include "support/support.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("compile");

TEST_CASE("the megakernel compiles for each shape with no spills") {
  std::vector<Program> programs;
  for (const std::string_view text :
       {qwen3_5_0_8b_config, qwen3_8b_config, gemma3_27b_config, qwen3_30b_config})
    programs.push_back(models::MegakernelPlan{
        models::WeightForms{}.applied_to(parse_config(text), Arch::sm_90a),
        Arch::sm_90a,
        {132}}.program);
  for (const int small : {0, 2})
    programs.push_back(
        models::MegakernelPlan{parse_config(small_configs()[small]), Arch::sm_90a, {132}}.program);
  const models::ModelConfig packed = packed_config(qwen3_8b_config, {"int4", {}, "fp8"});
  for (const int width : models::megakernel_widths)
    programs.push_back(models::MegakernelPlan{packed, Arch::sm_90a, {132, width}}.program);
  for (const int width : {1, 8})
    programs.push_back(models::MegakernelPlan{
        packed, Arch::sm_90a, {.blocks = 132, .width = width, .cache_dtype = DType::e4m3}}
                           .program);
  programs.push_back(
      models::MegakernelPlan{packed_config(expert_configs()[2], {"fp8"}), Arch::sm_90a, {132, 8}}.program);
  programs.push_back(
      models::MegakernelPlan{packed_config(qwen3_8b_config, {"nvfp4"}), Arch::sm_90a, {132}}.program);
  const models::ModelConfig hybrid = parse_config(qwen3_5_0_8b_config);
  programs.push_back(models::MegakernelPlan{
      models::DrafterCheckpoint{{}, hybrid, device::WeightType::int4}.config.draft,
      Arch::sm_90a,
      {132}}.program);
  const models::DrafterCheckpoint dflash{
      {.json = models::usual_drafter("dflash", packed)}, packed, device::WeightType::int4};
  programs.push_back(models::MegakernelPlan{dflash.config.draft, Arch::sm_90a, {132, 8}}.program);
  const std::vector<Module> modules = Compiler{Arch::sm_90a}.compile_all(programs);
  for (const Module& module : modules) {
    const Binary& binary = module.binary();
    INFO("program ", &module - modules.data(), ": ", binary.log());
    CHECK(binary.log().find("warning") == std::string::npos);
    CHECK(binary.kernels()[0].spill_bytes + binary.kernels()[0].stack_bytes == 0);
  }
  const auto disassemble = [](const Module& module) { return module.binary().sass(); };
  for (const std::string& sass : parallel_map(modules, disassemble))
    CHECK(sass.find("desc[UR1]") == std::string::npos);  // see `copy_async_once`
}

TEST_CASE("the megakernel compiles for each other target with no spills") {
  const models::ModelConfig packed = packed_config(qwen3_8b_config, {"int4"});
  models::ModelConfig experts = parse_config(R"({"model_type": "gpt_oss", "num_hidden_layers": 24,
      "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}})");
  experts.pack_as_declared();
  const std::array<std::tuple<Arch, int, int, models::ModelConfig>, 6> cases{
      {{Arch::sm_80, 108, 2, parse_config(qwen3_8b_config)},
       {Arch::sm_86, 82, 1, packed},
       {Arch::sm_89, 128, 8, packed},
       {Arch::sm_100, 148, 1, parse_config(llama_1b_config)},
       {Arch::sm_120, 170, 1, parse_config(qwen3_8b_config)},
       {Arch::sm_120, 170, 1, experts}}};
  parallel_for(cases.size(), [&](std::size_t i) {
    const auto& [arch, blocks, width, config] = cases[i];
    const models::MegakernelPlan plan{models::WeightForms{}.applied_to(config, arch), arch, {blocks, width}};
    const Binary binary = plan.compile(Compiler{arch}).binary();
    INFO(to_string(arch), ": ", binary.log());
    CHECK(binary.kernels()[0].spill_bytes + binary.kernels()[0].stack_bytes == 0);
  });
}

TEST_CASE("a model's bundle serves both engines") {
  const TempDir root;
  const std::string text = small_configs().at(3);
  root.write("config.json", text);
  const fs::path folder = root / "bundle";
  const std::vector<std::string> again{"bundle", folder, "--arch=sm_86", "--out", root / "new"};
  REQUIRE(run_kjit({"bundle", "--model", root.path(), "--arch=sm_86", "--out", folder}).status == 0);
  CHECK_CONTAINS(run_kjit(again).errors, "name its model with --model");

  const Compiler server{Arch::sm_86,
                        {.cache_dir = root / "empty", .bundles = std::vector{folder}, .no_compile = true}};
  const auto megakernel = [&](int blocks) {
    return models::MegakernelPlan{parse_config(text), Arch::sm_86, {blocks}}.compile(server);
  };
  const models::ModelConfig config = parse_config(text);
  CHECK_NOTHROW(server.compile(models::widen_program()));
  models::ComposedPlan ops{config, Arch::sm_86, DType::bf16, 100, {.shares_keys = true}};
  ops.compile(server);
  CHECK((*ops.head.plain).binary().origin() == Origin::bundle);
  CHECK(megakernel(82).binary().origin() == Origin::bundle);
  CHECK_ERROR(Unavailable, "megakernel of 132 blocks", megakernel(132));
}

TEST_SUITE_END();

}  // namespace kjit::test
