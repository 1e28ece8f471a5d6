// kjit._core. The package's Python files give it its public form.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>

#include <kjit/kjit.hpp>

#include "bindings.hpp"
#include "jit/toolkit.hpp"
#include "registry/tuner.hpp"

namespace kjit::python {
namespace {

/// Errors are tried from the last bound to the first.
template <class Exception>
nb::handle bind_error(nb::module_& module, const char* name, nb::handle bases) {
  const nb::handle type =
      PyErr_NewException(fmt::format("kjit._core.{}", name).c_str(), bases.ptr(), nullptr);
  module.attr(name) = type;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* raised) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Exception& error) {
          PyErr_SetObject(static_cast<PyObject*>(raised), text_of(error.what()).ptr());
        }
      },
      type.ptr());
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::handle error = bind_error<Error>(module, "Error", PyExc_Exception);
  bind_error<OutOfMemory>(module, "OutOfMemory", bind_error<DriverError>(module, "DriverError", error));
  bind_error<CompileError>(module, "CompileError", error);
  bind_error<Unavailable>(module, "Unavailable", error);
  bind_error<InvalidArgument>(module, "InvalidArgument", nb::make_tuple(error, nb::handle{PyExc_ValueError}));
}

void bind_binary(nb::module_& module) {
  nb::class_<KernelResources>(module, "KernelResources")
      .def_ro("name", &KernelResources::name)
      .def_ro("registers", &KernelResources::registers)
      .def_ro("shared_bytes", &KernelResources::shared_bytes)
      .def_ro("stack_bytes", &KernelResources::stack_bytes)
      .def_ro("spill_bytes", &KernelResources::spill_bytes)
      .def("__repr__", [](const KernelResources& k) {
        return fmt::format(
            "KernelResources(name='{}', registers={}, shared_bytes={}, stack_bytes={}, spill_bytes={})",
            k.name, k.registers, k.shared_bytes, k.stack_bytes, k.spill_bytes);
      });

  nb::class_<Binary>(module, "Binary")
      .def("key", &Binary::key)
      .def("arch", [](const Binary& binary) { return to_string(binary.arch()); })
      .def("origin", [](const Binary& binary) { return to_string(binary.origin()); })
      .def("kernels",
           [](const Binary& binary) { return std::vector(binary.kernels().begin(), binary.kernels().end()); })
      .def("cubins",
           [](const Binary& binary) {
             nb::list all;
             for (const std::string_view cubin : binary.cubins())
               all.append(nb::bytes{cubin.data(), cubin.size()});
             return all;
           })
      .def("ptx", [](const Binary& binary) { return text_of(binary.ptx()); })
      .def("log", [](const Binary& binary) { return text_of(binary.log()); })
      .def("source", [](const Binary& binary) { return text_of(binary.source()); })
      .def("sass", [](const Binary& binary) { return text_of(without_gil([&] { return binary.sass(); })); });
}

void bind_compilers(nb::module_& module) {
  nb::class_<CompilerOptions>(module, "CompilerOptions")
      .def(nb::init<>())
      .def_rw("cache_dir", &CompilerOptions::cache_dir)
      .def_rw("cache_bytes", &CompilerOptions::cache_bytes)
      .def_rw("bundles", &CompilerOptions::bundles)
      .def_rw("no_compile", &CompilerOptions::no_compile)
      .def_rw("record", &CompilerOptions::record)
      .def_rw("tuning_dir", &CompilerOptions::tuning_dir)
      .def_rw("gpu_model", &CompilerOptions::gpu_model)
      .def_rw("line_info", &CompilerOptions::line_info)
      .def_prop_rw(
          "arch", [](const CompilerOptions& options) { return options.arch ? to_string(*options.arch) : ""; },
          [](CompilerOptions& options, std::string_view name) { options.arch = parse_arch(name); });
  nb::class_<Compilers>(module, "Compilers").def(nb::init<CompilerOptions>());
}

std::string tune_spec(const Compilers& compilers, const std::string& spec, int device,
                      const decltype(TuneOptions::sizes)& sizes, bool store, nb::handle progress) {
  Interruptible call;
  const auto report = [&](auto done, auto total) { call.hold_for([&] { progress(done, total); }); };
  return registry::to_json(tune(context_of(device), spec, {sizes, store, report, compilers.options()}))
      .dump();
}

std::size_t bundle_specs(const Compilers& compilers, const fs::path& folder, std::vector<std::string> specs,
                         std::vector<Program> programs, const std::vector<std::string>& archs) {
  BundleContents contents{std::move(specs), std::move(programs)};
  for (const std::string& arch : archs) contents.archs.push_back(parse_arch(arch));
  return write_bundle(folder, contents, compilers.options());
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // PyTorch's registry of custom ops holds ours past the interpreter's end
  prepare_for_exit();
  bind_errors(module);
  bind_binary(module);
  bind_compilers(module);
  bind_ranks(module);
  bind_model(module);
  bind_decoder(module);
  bind_grammar(module);
  bind_scheduler(module);
  bind_drafts(module);
  bind_commands(module);
  bind_gram(module);
  bind_ops(module);
  bind_programs(module);
  bind_quant(module);
  bind_testing(module);
  module.def("version", version);
  module.def("add_toolkit", jit::add_toolkit);
  module.def(
      "device_count", [] { return devices().size(); }, WithoutGil{});
  module.def("tune", tune_spec);
  module.def("write_bundle", bundle_specs, nb::call_guard<Interruptible>{});
}

}  // namespace kjit::python
