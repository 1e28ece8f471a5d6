#include "bindings.hpp"
#include "registry/any_spec.hpp"
#include "registry/named_arguments.hpp"

namespace kjit::python {
namespace {

using registry::Argument;
using registry::ArgumentInfo;

Argument argument_from(nb::handle value, ArgumentInfo::Kind kind, TensorReader& tensors) {
  if (value.is_none()) return {};
  if (kind == ArgumentInfo::Kind::integer) return scalar_from<std::int64_t>(value, "an integer");
  if (kind == ArgumentInfo::Kind::number) return scalar_from<double>(value, "a number");
  if (!TensorReader::can_read(value)) fail("expected a tensor, got {}", nb::inst_name(value).c_str());
  return tensors.read(value, kind == ArgumentInfo::Kind::output);
}

class NativeOp {
 public:
  NativeOp(std::shared_ptr<Compilers> compilers, const std::string& spec,
           const std::optional<std::string>& arch, int device)
      : compilers_{std::move(compilers)}, spec_{Json::parse(spec)} {
    if (!arch) {
      first_ = on(device);
      return;
    }
    const ReleasedGil released;
    first_ = spec_.compile(compilers_->for_arch(parse_arch(*arch)));
  }

  const registry::AnyOp& first() const { return *first_; }

  // These give nothing, and do nothing, if a tensor must first be `exported` in Python.

  std::optional<bool> call(const nb::dict& given, std::optional<std::uintptr_t> stream, bool exported) {
    TensorReader tensors;
    const auto arguments = read(given, tensors, exported);
    if (!arguments) return std::nullopt;
    const int device = tensors.device().value();
    on(device)->execute(stream_for(device, stream, tensors), *arguments);
    return true;
  }

  std::optional<std::size_t> workspace_bytes(const nb::dict& given, bool exported) {
    TensorReader tensors;
    const auto arguments = read(given, tensors, exported);
    if (!arguments) return std::nullopt;
    return on(tensors.device().value())->workspace_bytes(*arguments);
  }

 private:
  const registry::SharedOp& on(int device) {
    return loaded_.on(device, [&] { return spec_.compile(compilers_->for_device(device)); });
  }

  std::optional<std::vector<Argument>> read(const nb::dict& given, TensorReader& tensors,
                                            bool exported) const {
    const registry::OpType& type = spec_.type();
    std::vector<Argument> arguments(first_->arguments().size());
    for (const auto [key, value] : given) {
      if (!exported && !is_plain_scalar(value) && !TensorReader::can_read(value)) return std::nullopt;
      const std::size_t index = registry::argument_index(*first_, nb::cast<const char*>(key));
      const ArgumentInfo& info = first_->arguments()[index];
      try {
        arguments[index] = argument_from(value, info.kind, tensors);
      } catch (const InvalidArgument& error) {
        fail("{}: {}: {}", type.name, info.name, error.what());
      }
    }
    if (!tensors.device()) fail_without_gpu(arguments);
    return arguments;
  }

  [[noreturn]] void fail_without_gpu(const std::vector<Argument>& arguments) const {
    const registry::OpType& type = spec_.type();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (!std::holds_alternative<TensorView>(arguments[i])) continue;
      fail("{}: {}: expected a tensor on a GPU, got one in host memory", type.name,
           first_->arguments()[i].name);
    }
    fail("{}: {} is missing", type.name, type.arguments[0].name);
  }

  std::shared_ptr<Compilers> compilers_;
  registry::AnySpec spec_;
  registry::SharedOp first_;
  PerDevice<registry::SharedOp> loaded_;
};

}  // namespace

void bind_ops(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<NativeOp>(module, "Op")
      .def(nb::init<std::shared_ptr<Compilers>, const std::string&, const std::optional<std::string>&, int>(),
           "compilers"_a, "spec"_a, "arch"_a.none(), "device"_a)
      .def_prop_ro("spec", [](const NativeOp& op) { return op.first().spec().dump(); })
      .def_prop_ro("binary", [](const NativeOp& op) { return op.first().binary(); })
      .def("workspace_bytes", &NativeOp::workspace_bytes, "arguments"_a, "exported"_a)
      .def("call", &NativeOp::call, "arguments"_a, "stream"_a.none(), "exported"_a);

  module.def("describe_ops", [] { return registry::describe_ops().dump(); });
}

}  // namespace kjit::python
