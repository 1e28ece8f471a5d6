#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>

#include <kjit/quant/gptq.hpp>
#include <kjit/quant/quantize.hpp>

#include "gram.hpp"
#include "model/config.hpp"
#include "ops/quant/quant_linear.hpp"
#include "ops/spec_json.hpp"

namespace kjit::python {
namespace {

WeightFormat format_from(const std::string& text) {
  return ops::format_of(ops::spec_from_json<QuantLinearSpec>(Json::parse(text)));
}

template <class T>
nb::object numpy_rows(const PackedWeights& weights, std::vector<T>& values) {
  const auto rows = static_cast<std::size_t>(ops::PackedShape{weights.spec()}.rows());
  return nb::ndarray<nb::numpy, T>{values.data(), {rows, values.size() / rows}, nb::handle{}}.cast(
      nb::rv_policy::copy);
}

/// Other libraries cannot take memory from kjit's pool, so the scratch goes back to the device.
std::pair<PackedWeights, double> run_gptq(const quant::Gptq& gptq, nb::handle weight, NativeGram& gram,
                                          const std::string& format) {
  return gram.on(
      0, [&, view = tensor_from("gptq: weight", weight, false)](auto& accumulator, const Stream& stream) {
        const auto give_back = [&] {
          stream.synchronize();
          context_of(gram.device).pool().trim();
        };
        try {
          const auto [weights, damping] = gptq.quantize(stream, view, accumulator, format_from(format));
          give_back();
          return std::pair{weights, damping};
        } catch (const Error&) {
          give_back();
          throw;
        }
      });
}

nb::tuple quantize(Compilers& compilers, int device, const fs::path& model, const fs::path& out,
                   const std::string& format, std::optional<int> group_size,
                   const std::optional<std::string>& head,
                   const std::optional<std::vector<std::vector<int>>>& calibration, nb::handle progress,
                   const std::optional<Ranks>& ranks) {
  quant::QuantizeSummary summary;
  {
    Interruptible call;
    quant::QuantizeOptions options{format, group_size, head, {}, ranks};
    options.progress = [&](int done, int layers) { call.hold_for([&] { progress(done, layers); }); };
    summary = calibration ? quant::quantize(compilers.for_device(device), model, out, *calibration, options)
                          : quant::quantize(model, out, options);
  }
  return nb::make_tuple(summary.layer_errors, summary.calibration_tokens, summary.held_out_tokens,
                        summary.perplexity_before, summary.perplexity_after, summary.seldom_experts);
}

}  // namespace

void bind_quant(nb::module_& module) {
  using Self = const PackedWeights&;
  nb::class_<PackedWeights>(module, "PackedWeights")
      .def_static("from_floats",
                  [](nb::handle weight, const std::string& format) {
                    const TensorView view = tensor_from("weight", weight, false);
                    return without_gil([&] { return PackedWeights::from_floats(view, format_from(format)); });
                  })
      .def_static(
          "from_integers",
          [](nb::handle integers, nb::handle scales, const std::string& format, nb::handle zeros,
             nb::handle row_scales) {
            const std::array views{
                tensor_from("integers", integers, false), tensor_from("scales", scales, false),
                zeros.is_none() ? TensorView{} : tensor_from("zeros", zeros, false),
                row_scales.is_none() ? TensorView{} : tensor_from("row_scales", row_scales, false)};
            return without_gil([&] {
              return PackedWeights::from_integers(views[0], views[1], format_from(format), views[2],
                                                  views[3]);
            });
          },
          nb::arg{}, nb::arg{}, nb::arg{}, nb::arg{}.none(), nb::arg{}.none())
      .def_static("load", PackedWeights::load, WithoutGil{})
      .def("save", &PackedWeights::save, WithoutGil{})
      .def("to_host", &PackedWeights::to_host, WithoutGil{})
      .def(
          "to_device",
          [](Self self, int device) { return self.to_device(context_of(device).pool(), stream_on(device)); },
          WithoutGil{})
      .def("unpack",
           [](Self self) {
             auto [integers, scales] = without_gil([&] { return self.unpack(); });
             return std::pair{numpy_rows(self, integers), numpy_rows(self, scales)};
           })
      .def("unpack_zeros",
           [](Self self) {
             auto zeros = without_gil([&] { return self.unpack_zeros(); });
             return numpy_rows(self, zeros);
           })
      .def("unpack_row_scales",
           [](Self self) {
             auto scales = without_gil([&] { return self.unpack_row_scales(); });
             return numpy_rows(self, scales);
           })
      .def("spec", [](Self self) { return to_json(self.spec()); })
      .def("device", [](Self self) { return self.weight().device; })
      .def("weight", [](Self self) { return share(self.weight(), nb::cast(self, nb::rv_policy::copy)); })
      .def("scales", [](Self self) { return share(self.scales(), nb::cast(self, nb::rv_policy::copy)); })
      .def("zeros", [](Self self) { return share(self.zeros(), nb::cast(self, nb::rv_policy::copy)); });

  const nb::arg given;
  module.def("quantize", quantize, given, given, given, given, given, nb::arg{}.none(), nb::arg{}.none(),
             nb::arg{}.none(), given, nb::arg{}.none());

  nb::class_<quant::Gptq>(module, "Gptq")
      .def_static(
          "create",
          [](Compilers& compilers, int device) { return quant::Gptq{compilers.for_device(device)}; },
          WithoutGil{})
      .def("quantize", run_gptq);
}

}  // namespace kjit::python
