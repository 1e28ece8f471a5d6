#pragma once

#include "registry/op_type.hpp"

namespace kjit::test {

/// Claims one op's spec, and runs another's kernel.
class Impostor final : public registry::AnyOp {
 public:
  Impostor(registry::SharedOp claimed, registry::SharedOp run)
      : claimed_{std::move(claimed)}, run_{std::move(run)} {}

  const registry::OpType& type() const override { return claimed_->type(); }
  Json spec() const override { return claimed_->spec(); }
  std::string spec_id() const override { return claimed_->spec_id(); }
  const Binary& binary() const override { return run_->binary(); }
  ops::Problem problem(const ops::Sizes& sizes, bool options) const override {
    return claimed_->problem(sizes, options);
  }
  ops::Outputs reference(const ops::Inputs& inputs) const override { return claimed_->reference(inputs); }
  std::span<const registry::ArgumentInfo> arguments() const override { return claimed_->arguments(); }
  ops::RunSnippet plain_snippets(const Stream& stream,
                                 std::span<const registry::Argument> arguments) const override {
    return claimed_->plain_snippets(stream, arguments);
  }
  Json plain_spec() const override { return claimed_->plain_spec(); }
  void execute(const Stream& stream, std::span<const registry::Argument> arguments) const override {
    run_->execute(stream, arguments);
  }
  std::size_t workspace_bytes(std::span<const registry::Argument> arguments) const override {
    return run_->workspace_bytes(arguments);
  }

 private:
  registry::SharedOp claimed_;
  registry::SharedOp run_;
};

}  // namespace kjit::test
