#pragma once

#include "core/parallel.hpp"
#include "ops/problem.hpp"
#include "ops/spec_json.hpp"
#include "registry/any_spec.hpp"
#include "registry/operands.hpp"
#include "support/support.hpp"

namespace kjit::test {

/// A tensor of any dtype that owns its device memory.
struct DeviceTensor : TensorView {
  Buffer<std::byte> memory;
};

/// The fixture of the GPU tests.
class Gpu {
 public:
  Gpu();

  DeviceTensor upload(DType dtype, const Dims& shape, const std::vector<double>& values) const;
  DeviceTensor random(DType dtype, const Dims& shape, ops::Operand::Generator generate = ops::activation);

  /// Full of NaN.
  DeviceTensor output(DType dtype, const Dims& shape) const;

  std::vector<double> values_of(const DeviceTensor& tensor) const;
  bool same_bits(const DeviceTensor& a, const DeviceTensor& b) const;

  /// Compiles the specs and checks each against its reference in every layout, in parallel.
  void check_parity(const std::vector<ops::Sample<Json>>& samples) const;

  /// From here on the compiler gives sm_80 code, which a newer GPU runs from its PTX.
  void use_code_for(Arch arch);
  void use_sm_80() { use_code_for(Arch::sm_80); }

  Context context;
  Stream stream{context};
  Compiler compiler{context};

 private:
  std::uint64_t seed_ = 0;
};

struct GpuModels : Gpu {
  /// With random weights, which stay in `folder`.
  Model load(std::string_view config) const;

  TempDir folder;
};

/// Gives each case a fixture and a thread. They compile on every core, and streams of one process share the
/// GPU better than processes do.
template <class Fixture>
void check_together(const auto& cases, const auto& check) {
  parallel_for(std::size(cases), [&](std::size_t i) {
    INFO("case ", i);
    Fixture fixture;
    check(fixture, cases[i]);
  });
}

}  // namespace kjit::test
