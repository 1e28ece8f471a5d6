// Users' own kernels.

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include <algorithm>

#include <kjit/runtime/tensor_map.hpp>

#include "bindings.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "ops/element.hpp"
#include "registry/tuner.hpp"
#include "runtime/kernel_state.hpp"

namespace kjit::python {
namespace {

template <class Set>
void with_number(nb::handle value, const Set& set) {
  if (PyBool_Check(value.ptr())) return set(bool{});
  if (PyFloat_Check(value.ptr())) return set(float{});
  if (int narrow = 0; nb::try_cast(value, narrow)) return set(int{});
  set(std::int64_t{});
}

void set_config(Config& config, const std::string& name, nb::handle value) {
  constexpr std::string_view expected = "a bool, an integer, a float, a list of them or a dtype's name";
  if (nb::isinstance<nb::str>(value)) {
    config.set(name, parse_dtype(nb::cast<std::string>(value)));
  } else if (std::vector<int> narrow; nb::try_cast(value, narrow, false)) {
    config.set(name, narrow);
  } else if (std::vector<std::int64_t> wide; nb::try_cast(value, wide, false)) {
    config.set(name, wide);
  } else if (std::vector<float> reals; nb::try_cast(value, reals)) {
    config.set(name, reals);
  } else {
    with_number(value, [&]<class T>(T /*type*/) { config.set(name, scalar_from<T>(value, expected)); });
  }
}

Config config_from(const nb::dict& values) {
  Config config;
  for (const auto item : values) {
    const auto key = scalar_from<std::string>(item.first, "a name");
    blaming("config: " + quote(key), [&] { set_config(config, key, item.second); });
  }
  return config;
}

/// Says whether it gave True. An InvalidArgument keeps its type, since that only rejects a candidate.
bool call_back(nb::handle function, const auto&... arguments) {
  const nb::gil_scoped_acquire held;
  try {
    return function(arguments...).is(nb::handle{Py_True});
  } catch (const nb::python_error& error) {
    if (!error.matches(nb::module_::import_("kjit._core").attr("InvalidArgument"))) throw;
    fail("{}", nb::str(error.value()).c_str());
  }
}

/// Gives the best one's place, and each one's time or rejection as JSON.
nb::tuple tune_program(Compilers& compilers, const Program& program, const std::vector<nb::dict>& configs,
                       int device, nb::handle launch, nb::handle check, const std::string& problem,
                       bool again) {
  ProgramTrial trial{.problem = problem, .again = again};
  for (const nb::dict& values : configs) trial.configs.push_back(config_from(values));
  const TunedProgram tuned = [&] {
    trial.launch = [&](const Module& /*module*/, std::size_t config, const Stream& stream) {
      call_back(launch, config, reinterpret_cast<std::uintptr_t>(stream.handle()));
    };
    trial.check = [&](const std::function<void()>& run) {
      const nb::gil_scoped_acquire held;
      return call_back(check, nb::cpp_function([&] { run(); }, WithoutGil{}));
    };
    const Interruptible call;
    return tune(compilers.for_device(device), program, trial);
  }();
  Json::Array candidates;
  for (const TuneCandidate& candidate : tuned.candidates) candidates.push_back(registry::to_json(candidate));
  return nb::make_tuple(tuned.config, Json{candidates}.dump());
}

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// An integer that fits `size` bytes, signed or not, since PTX does not say which.
std::string integer_bytes(nb::handle value, std::size_t size) {
  if (std::uint64_t large = 0; size == 8 && nb::try_cast(value, large)) return bytes_of(large);
  const auto number = scalar_from<std::int64_t>(value, size == 8 ? "an integer or a tensor" : "an integer");
  if (size < 8 &&
      (number >= std::int64_t{1} << (8 * size) || number < -(std::int64_t{1} << (8 * size - 1)))) {
    fail("{} does not fit {} bytes", number, size);
  }
  return bytes_of(number).substr(0, size);
}

std::string scalar_bytes(nb::handle value, const jit::Parameter& parameter,
                         const jit::DeclaredParameter& declared) {
  using Kind = jit::Parameter::Kind;
  if (PyBytes_Check(value.ptr())) return {PyBytes_AsString(value.ptr()), nb::len(value)};
  if (parameter.kind == Kind::floating) {
    const auto number = scalar_from<double>(value, "a number");
    return parameter.size == sizeof(float) ? bytes_of(static_cast<float>(number)) : bytes_of(number);
  }
  if (declared.pointer == false && declared.dtype &&
      is_floating(*declared.dtype)) {  // a half or an FP8, which is a struct
    std::string bytes(size_of(*declared.dtype), '\0');
    ops::write_element(*declared.dtype, scalar_from<double>(value, "a number"),
                       reinterpret_cast<std::byte*>(bytes.data()));
    return bytes;
  }
  if (parameter.kind == Kind::bytes) fail("expected the {} bytes of a struct", parameter.size);
  return value.is_none() ? bytes_of<void*>(nullptr) : integer_bytes(value, parameter.size);
}

std::string argument_bytes(nb::handle value, const detail::KernelState& kernel, std::size_t index,
                           const LaunchConfig& config) {
  if (!TensorReader::can_read(value)) {
    try {
      return scalar_bytes(value, kernel.parameters[index], kernel.declared[index]);
    } catch (const InvalidArgument& error) {
      fail("{}: parameter {}: {}", kernel.name, index + 1, error.what());
    }
  }
  const kjit_tensor tensor = TensorReader{}.read_any(value, false);
  const TensorView view = blaming(kernel.name, [&] { return view_as(tensor, DType::u8); });
  if (kernel.parameters[index].kind != jit::Parameter::Kind::integer)
    fail("{}: parameter {} is no pointer, got a tensor", kernel.name, index + 1);
  kernel.require_tensor(index, view, config);
  kernel.require_points_to(index, dtype_of_tensor(tensor), dtype_name_of(tensor));
  return bytes_of(view.data);
}

std::string_view kind_of(const jit::Parameter& parameter, const jit::DeclaredParameter& declared) {
  if (declared.pointer == true) return declared.to_const ? "input" : "output";
  if (parameter.kind == jit::Parameter::Kind::floating || (declared.dtype && is_floating(*declared.dtype)))
    return "number";
  if (declared.dtype == DType::boolean) return "flag";
  return parameter.kind == jit::Parameter::Kind::integer && (declared.dtype || parameter.size < sizeof(void*))
             ? "integer"
             : "unknown";
}

nb::bytes tensor_map(nb::handle tensor, const std::vector<std::int64_t>& box, int swizzle, int l2_promotion) {
  const TensorView view = tensor_from("tensor map", tensor, false);
  if (view.device == host_device) fail("tensor map: expected a tensor on a GPU");
  const TensorMap map = TensorMap::of(context_of(view.device), view, Dims{box}, {swizzle, l2_promotion});
  return nb::bytes{map.bytes.data(), map.bytes.size()};
}

class NativeKernel {
 public:
  NativeKernel(std::shared_ptr<Compilers> compilers, Program program, std::string name)
      : compilers_{std::move(compilers)}, program_{std::move(program)}, name_{std::move(name)} {}

  void load(int device) { on(device); }

  std::vector<std::string> parameter_kinds(int device) {
    const detail::KernelState& kernel = state_of(on(device));
    std::vector<std::string> kinds(kernel.parameters.size());
    std::ranges::transform(kernel.parameters, kernel.declared, kinds.begin(), kind_of);
    return kinds;
  }

  /// False, with nothing done, if a tensor must first be `exported` in Python.
  bool launch(const nb::list& values, const LaunchConfig& config, int default_device,
              std::optional<std::uintptr_t> stream, bool exported) {
    TensorReader tensors;
    for (const nb::handle value : values) {
      if (TensorReader::can_read(value)) {
        blaming(name_, [&] { tensors.read_any(value, false); });
      } else if (!exported && !is_plain_scalar(value)) {
        return false;
      }
    }
    const int device = tensors.device().value_or(default_device);
    const detail::KernelState& kernel = state_of(on(device));
    kernel.require_count(values.size());
    std::vector<std::string> bytes(values.size());
    std::vector<detail::KernelArgument> arguments;
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      bytes[i] = argument_bytes(values[i], kernel, i, config);
      arguments.push_back({bytes[i].data(), bytes[i].size(), detail::KernelArgument::Kind::other});
    }
    kernel.launch(stream_for(device, stream, tensors), config, arguments);
    return true;
  }

 private:
  const Kernel& on(int device) {
    return loaded_.on(device, [&] { return compilers_->for_device(device).compile(program_).kernel(name_); });
  }

  std::shared_ptr<Compilers> compilers_;
  Program program_;
  std::string name_;
  PerDevice<Kernel> loaded_;
};

using Extents = std::array<std::int64_t, 3>;

Dim3 dim3_from(const Extents& extents) { return {extents[0], extents[1], extents[2]}; }

}  // namespace

void bind_programs(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, std::string name, std::string source, const nb::dict& values,
              std::map<std::string, std::string> headers, std::vector<std::filesystem::path> include_dirs,
              std::vector<std::string> options, std::vector<std::string> kernels) {
             new (self)
                 Program{std::move(name),         std::move(source),  config_from(values), std::move(headers),
                         std::move(include_dirs), std::move(options), std::move(kernels)};
           });

  module.def(
      "compile_program",
      [](Compilers& compilers, const Program& program, const std::optional<std::string>& arch, int device) {
        return (arch ? compilers.for_arch(parse_arch(*arch)) : compilers.for_device(device))
            .compile(program)
            .binary();
      },
      "compilers"_a, "program"_a, "arch"_a.none(), "device"_a, WithoutGil{});

  module.def("tune_program", tune_program);
  module.def("tensor_map", tensor_map);
  nb::class_<LaunchConfig>(module, "LaunchConfig")
      .def("__init__", [](LaunchConfig* self, Extents grid, Extents block, std::size_t shared_bytes,
                          Extents cluster, bool cooperative, bool dependent, bool strided) {
        new (self) LaunchConfig{dim3_from(grid), dim3_from(block), shared_bytes, dim3_from(cluster),
                                cooperative,     dependent,        strided};
      });

  nb::class_<NativeKernel>(module, "Kernel")
      .def(nb::init<std::shared_ptr<Compilers>, Program, std::string>())
      .def("load", &NativeKernel::load)
      .def("parameter_kinds", &NativeKernel::parameter_kinds)
      .def("launch", &NativeKernel::launch, "arguments"_a, "config"_a, "default_device"_a, "stream"_a.none(),
           "exported"_a);
}

}  // namespace kjit::python
