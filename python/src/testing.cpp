#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>

#include <kjit/registry/testing.hpp>

#include "bindings.hpp"
#include "core/dtype.hpp"

namespace kjit::python {
namespace {

using Doubles = nb::ndarray<const double, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// A name, a dtype, a shape, an input's elements, and whether it is an output.
using GivenOperand =
    std::tuple<std::string, std::string, std::vector<std::int64_t>, std::optional<Doubles>, bool>;

Operand operand_from(const GivenOperand& given) {
  const auto& [name, dtype, shape, elements, is_output] = given;
  Operand operand{name, blaming(name, [&] { return parse_dtype(std::get<1>(given)); }), Dims{shape}};
  if (!elements) return operand;
  operand.generate = [first = elements->data()](std::int64_t index, double /*noise*/) {
    return first[index];
  };
  operand.updated = is_output;
  return operand;
}

Launcher launcher_of(nb::handle function) {
  return [function](const Stream& /*stream*/, const Tensors& tensors) {
    const nb::gil_scoped_acquire held;
    nb::dict shared;
    for (const auto& [name, view] : tensors)
      shared[name.c_str()] = nb::cast(share(view, {}), nb::rv_policy::reference);
    function(shared);
  };
}

/// Against `composed` if that is given, and else against what is `expected`.
Parity check_kernel(int device, const std::vector<GivenOperand>& given, nb::handle kernel,
                    const std::map<std::string, Doubles>& expected, nb::handle composed,
                    std::optional<double> tolerance, bool strided) {
  std::vector<Operand> operands(given.size());
  std::ranges::transform(given, operands.begin(), operand_from);
  Values values;
  for (const auto& [name, elements] : expected)
    values[name].assign(elements.data(), elements.data() + elements.size());
  const bool is_composed = !composed.is_none();
  const ReleasedGil released;
  if (is_composed)
    return check(context_of(device), operands, launcher_of(kernel), launcher_of(composed),
                 {tolerance, strided});
  return check(context_of(device), operands, launcher_of(kernel),
               [&](const Values& /*inputs*/) { return values; }, {tolerance, strided});
}

}  // namespace

void bind_testing(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Parity>(module, "Parity")
      .def_prop_ro("passed", &Parity::passed)
      .def_ro("failure", &Parity::failure)
      .def_ro("worst", &Parity::worst)
      .def_ro("largest_error", &Parity::largest_error)
      .def_ro("wrong", &Parity::wrong)
      .def_ro("compared", &Parity::compared)
      .def("__bool__", &Parity::passed)
      .def("__repr__", &Parity::report);
  module.def("check", check_kernel, "device"_a, "operands"_a, "kernel"_a, "expected"_a, "composed"_a.none(),
             "tolerance"_a.none(), "strided"_a);
}

}  // namespace kjit::python
