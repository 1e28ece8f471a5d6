// OpType and AnyOp, derived from an op's Definition.
#pragma once

#include <kjit/ops/op.hpp>

#include "ops/op_state.hpp"
#include "ops/spec_json.hpp"
#include "registry/op_type.hpp"
#include "registry/plain_snippets.hpp"

namespace kjit::registry {

/// For each type of member that an Args has: its kind, and the alternative of Argument that fills it.
template <class Member>
struct ArgumentTraits;

template <ArgumentInfo::Kind Value, class Alternative>
struct TraitsOf {
  static constexpr ArgumentInfo::Kind kind = Value;
  using Source = Alternative;
};

// clang-format off
template <> struct ArgumentTraits<ConstTensorView> : TraitsOf<ArgumentInfo::Kind::input, TensorView> {};
template <> struct ArgumentTraits<TensorView> : TraitsOf<ArgumentInfo::Kind::output, TensorView> {};
template <> struct ArgumentTraits<std::int64_t> : TraitsOf<ArgumentInfo::Kind::integer, std::int64_t> {};
template <> struct ArgumentTraits<double> : TraitsOf<ArgumentInfo::Kind::number, double> {};
// clang-format on

/// Whether a member of an Args holds the tensors that the spec declares.
template <class Member>
constexpr bool is_declared = std::same_as<Member, NamedInputs> || std::same_as<Member, NamedOutputs>;

template <class Spec>
class RegisteredOp final : public AnyOp {
  using Definition = ops::Definition<Spec>;

 public:
  RegisteredOp(const OpType& type, Compiler compiler, const Spec& spec)
      : type_{type},
        compiler_{std::move(compiler)},
        op_{Op<Spec>::compile(compiler_, spec)},
        arguments_{type.arguments} {
    const auto declare = [&](const TensorTypes& tensors, ArgumentInfo::Kind kind) {
      for (const auto& tensor : tensors) arguments_.push_back({tensor.first, kind});
    };
    if constexpr (requires { spec.inputs; }) declare(op_.spec().inputs, ArgumentInfo::Kind::input);
    if constexpr (requires { spec.outputs; }) declare(op_.spec().outputs, ArgumentInfo::Kind::output);
  }

  const OpType& type() const override { return type_; }
  Json spec() const override { return ops::spec_to_json(op_.spec()); }
  std::string spec_id() const override { return ops::spec_id(op_.spec()); }
  const Binary& binary() const override { return op_.binary(); }
  std::span<const ArgumentInfo> arguments() const override { return arguments_; }

  void execute(const Stream& stream, std::span<const Argument> arguments) const override {
    op_.execute(stream, args_from(arguments));
  }

  std::size_t workspace_bytes(std::span<const Argument> arguments) const override {
    return op_.workspace_bytes(args_from(arguments));
  }

  ops::Problem problem(const ops::Sizes& sizes, bool with_options) const override {
    return Definition::problem(op_.spec(), sizes, with_options);
  }

  ops::Outputs reference(const ops::Inputs& inputs) const override {
    return Definition::reference(op_.spec(), inputs);
  }

  ops::RunSnippet plain_snippets([[maybe_unused]] const Stream& stream,
                                 [[maybe_unused]] std::span<const Argument> arguments) const override {
    if constexpr (requires { op_.spec().inputs; }) {
      const auto& plan = state_of(op_).plan;
      return plain_runner(compiler_, Definition::program(plan).config, plan.binder,
                          args_from(arguments).inputs, stream);
    } else {
      return {};
    }
  }

  Json plain_spec() const override {
    if constexpr (requires { Definition::plain(op_.spec()); }) {
      return ops::spec_to_json(Definition::plain(op_.spec()));
    } else {
      return {};
    }
  }

 private:
  typename Spec::Args args_from(std::span<const Argument> arguments) const {
    typename Spec::Args args;
    auto fill = [&, next = arguments.begin()]<class Member>(std::string_view /*name*/,
                                                            Member& member) mutable {
      if constexpr (is_declared<Member>) {
        const auto kind =
            std::same_as<Member, NamedInputs> ? ArgumentInfo::Kind::input : ArgumentInfo::Kind::output;
        for (std::size_t i = type_.arguments.size(); i < arguments.size(); ++i) {
          const auto* tensor = std::get_if<TensorView>(&arguments[i]);
          if (tensor != nullptr && arguments_[i].kind == kind)
            member.push_back({std::string{arguments_[i].name}, *tensor});
        }
      } else if (const Argument& argument = *next++; !std::holds_alternative<std::monostate>(argument)) {
        member = std::get<typename ArgumentTraits<Member>::Source>(argument);
      }
    };
    Definition::arguments(args, fill);
    return args;
  }

  const OpType& type_;
  Compiler compiler_;
  Op<Spec> op_;
  std::vector<ArgumentInfo> arguments_;
};

template <class Spec>
class Registered final : public OpType {
  using Definition = ops::Definition<Spec>;

 public:
  static const OpType* instance() {
    static const Registered type;
    return &type;
  }

  Json normalize(const Json& spec) const override { return ops::spec_to_json(parse(spec)); }

  Json plan(const Json& spec, Arch arch) const override {
    const Spec parsed = parse(spec);
    return blaming(name, [&] { return ops::spec_to_json(Definition::plan(parsed, arch).spec); });
  }

  SharedOp compile(const Compiler& compiler, const Json& spec) const override {
    return std::make_shared<RegisteredOp<Spec>>(*this, compiler, parse(spec));
  }

  std::vector<Json> candidates() const override {
    std::vector<Json> tunings;
    for (const auto& tuning : Definition::candidates()) tunings.push_back(ops::tuning_to_json<Spec>(tuning));
    return tunings;
  }

  std::vector<ops::Sample<Json>> samples() const override {
    std::vector<ops::Sample<Json>> all;
    for (const auto& [spec, sizes] : Definition::samples()) all.push_back({ops::spec_to_json(spec), sizes});
    return all;
  }

 private:
  Registered() {
    name = Definition::name;
    summary = Definition::summary;
    check_sizes = Definition::check_sizes();
    bench_sizes = Definition::bench_sizes();

    const Spec defaults;
    const auto describe_in = [](std::vector<FieldInfo>& list) {
      return [&list](std::string_view field, const auto& value, std::string_view meaning) {
        list.push_back({field, ops::field_json(value), meaning});
      };
    };
    const auto describe_field = describe_in(fields);
    const auto describe_tuning = describe_in(tuning_fields);
    Definition::fields(defaults, describe_field);
    Definition::tuning_fields(defaults.tuning, describe_tuning);

    const typename Spec::Args args;
    const auto describe_argument = [this]<class Member>(std::string_view argument, const Member& /*member*/) {
      if constexpr (!is_declared<Member>) arguments.push_back({argument, ArgumentTraits<Member>::kind});
    };
    Definition::arguments(args, describe_argument);
  }

  Spec parse(const Json& spec) const {
    return blaming(name, [&] { return ops::spec_from_json<Spec>(spec); });
  }
};

}  // namespace kjit::registry
