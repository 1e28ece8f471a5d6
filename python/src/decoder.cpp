#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/unique_ptr.h>

#include <kjit/models/decoder.hpp>

#include "fields.hpp"
#include "model/config.hpp"
#include "model/generation.hpp"

namespace kjit::python {

void bind_decoder(nb::module_& module) {
  using Tokens = const std::vector<int>&;
  module.def("check_config", [](const fs::path& folder) { models::ModelConfig::load(folder); });
  using Defaults = models::SamplingDefaults;
  nb::class_<Defaults>(module, "SamplingDefaults")
      .def_static("load", &Defaults::load)
      .def("as_transformers", &Defaults::as_transformers)
      .def_ro("options", &Defaults::options)
      .def_ro("max_new_tokens", &Defaults::max_new_tokens)
      .def_ro("unserved", &Defaults::unserved);

  Fields<GenerateOptions>{module, "GenerateOptions"}
      .add_sampling_settings()
      .def_ro("most_tokens", &GenerateOptions::max_tokens)
      .def("is_end", [](const GenerateOptions& self, int token) {
        return std::ranges::count(self.end_tokens.value(), token) > 0;
      });
  Fields<DecoderOptions>{module, "DecoderOptions"}.add_loop_options();

  // kjit.Decoder holds a lock around these.
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<const Model&, const DecoderOptions&>(), Stoppable{})
      .def_static(
          "load",
          [](Compilers& compilers, const fs::path& folder, std::optional<int> device,
             const DecoderOptions& options) {
            return device ? Decoder::load(compilers.for_device(*device), folder, options)
                          : Decoder::load_reference(folder, options);
          },
          nb::arg{}, nb::arg{}, nb::arg{}.none(), nb::arg{}, Stoppable{})
      .def(
          "prefill", [](Decoder& self, Tokens tokens) { self.prefill(tokens); }, Stoppable{})
      .def("step", &Decoder::step, Stoppable{})
      .def("trace_step", &Decoder::trace_step, WithoutGil{})
      .def(
          "use_engine",
          [](Decoder& self, const std::string& name) { self.use_engine(models::parse_engine(name)); },
          WithoutGil{})
      .def_prop_ro("engine", [](const Decoder& self) { return std::string{to_string(self.engine())}; })
      .def("reset", &Decoder::reset, WithoutGil{})
      .def(
          "generate",
          [](Decoder& self, Tokens prompt, GenerateOptions options, nb::handle on_token) {
            Interruptible call;
            const auto emit = [&](int token) {
              bool going = false;
              call.hold_for([&] { going = on_token(token).is(nb::handle{Py_True}); });
              return going;
            };
            if (!on_token.is_none()) options.on_token = emit;
            return self.generate(prompt, options);
          },
          nb::arg{}, nb::arg{}, nb::arg{}.none())
      .def("logits",
           [](const Decoder& self) {
             std::vector<float> logits = without_gil([&] { return self.logits(); });
             return nb::ndarray<nb::numpy, float>{logits.data(), {logits.size()}, nb::handle{}}.cast(
                 nb::rv_policy::copy);
           })
      .def_prop_ro("draft_counts",
                   [](const Decoder& self) {
                     return nb::make_tuple(self.draft_counts().checked, self.draft_counts().accepted);
                   })
      .def_prop_ro("log_probs", [](const Decoder& self) { return list_of(self.log_probs()); })
      .def_prop_ro("position", &Decoder::position)
      .def_prop_ro("max_context", &Decoder::max_context)
      .def_prop_ro("vocabulary", &Decoder::vocabulary)
      .def_prop_ro("end_tokens", &Decoder::end_tokens);
}

}  // namespace kjit::python
