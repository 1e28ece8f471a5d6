// OpType and AnyOp, derived from an op's Definition.
#pragma once

#include <kjit/ops/op.hpp>

#include "ops/spec_json.hpp"
#include "registry/op_type.hpp"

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

template <class Spec>
class RegisteredOp final : public AnyOp {
  using Definition = ops::Definition<Spec>;

 public:
  RegisteredOp(const OpType& type, Op<Spec> op) : type_{type}, op_{std::move(op)} {}

  const OpType& type() const override { return type_; }
  Json spec() const override { return ops::spec_to_json(op_.spec()); }
  std::string spec_id() const override { return ops::spec_id(op_.spec()); }
  const Binary& binary() const override { return op_.binary(); }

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

  Json plain_spec() const override {
    if constexpr (requires { Definition::plain(op_.spec()); }) {
      return ops::spec_to_json(Definition::plain(op_.spec()));
    } else {
      return {};
    }
  }

 private:
  static typename Spec::Args args_from(std::span<const Argument> arguments) {
    typename Spec::Args args;
    auto fill = [next = arguments.begin()]<class Member>(std::string_view /*name*/, Member& member) mutable {
      const Argument& argument = *next++;
      if (!std::holds_alternative<std::monostate>(argument)) {
        member = std::get<typename ArgumentTraits<Member>::Source>(argument);
      }
    };
    Definition::arguments(args, fill);
    return args;
  }

  const OpType& type_;
  Op<Spec> op_;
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
    return std::make_shared<RegisteredOp<Spec>>(*this, Op<Spec>::compile(compiler, parse(spec)));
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
      arguments.push_back({argument, ArgumentTraits<Member>::kind});
    };
    Definition::arguments(args, describe_argument);
  }

  Spec parse(const Json& spec) const {
    return blaming(name, [&] { return ops::spec_from_json<Spec>(spec); });
  }
};

}  // namespace kjit::registry
