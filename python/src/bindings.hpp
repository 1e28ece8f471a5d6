#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <kjit/models/model.hpp>

#include "compilers.hpp"
#include "core/fail.hpp"
#include "dlpack.hpp"
#include "gil.hpp"

namespace kjit::python {

/// Compilers' logs and messages quote files, whose bytes may be anything.
inline nb::str text_of(std::string_view bytes) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

std::optional<DecoderEngine> engine_named(const std::optional<std::string>& name);

using Stoppable = nb::call_guard<Interruptible>;

void bind_commands(nb::module_& module);
void bind_decoder(nb::module_& module);
void bind_grammar(nb::module_& module);
void bind_gram(nb::module_& module);
void bind_model(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_programs(nb::module_& module);
void bind_quant(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_scheduler(nb::module_& module);
void bind_drafts(nb::module_& module);
void bind_testing(nb::module_& module);

/// For an object that threads of kjit's use, and let go of, without the GIL.
inline std::shared_ptr<nb::object> share_with_threads(nb::object object) {
  return {new nb::object{std::move(object)}, [](nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

/// Something compiled for each GPU that it is called on. The GIL guards it.
template <class Compiled>
class PerDevice {
 public:
  template <class Compile>
  const Compiled& on(int device, const Compile& compile) {
    if (const auto found = loaded_.find(device); found != loaded_.end()) return found->second;
    Compiled compiled = without_gil(compile);
    return loaded_.try_emplace(device, std::move(compiled)).first->second;
  }

 private:
  std::map<int, Compiled> loaded_;
};

/// The stream whose handle is given, or else the current one of the tensors' library.
inline Stream stream_for(int device, std::optional<std::uintptr_t> handle, const TensorReader& tensors) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds a stream as an integer
  void* pointer = handle ? reinterpret_cast<void*>(*handle) : tensors.current_stream();
  return Stream::borrow(context_of(device), static_cast<CUstream_st*>(pointer));
}

inline Stream stream_on(int device, std::uintptr_t handle = 0) { return stream_for(device, handle, {}); }

inline TensorView tensor_from(std::string_view name, nb::handle value, bool written) {
  return blaming(name, [&] {
    if (!TensorReader::can_read(value)) fail("expected a tensor, got {}", nb::inst_name(value).c_str());
    return TensorReader{}.read(value, written);
  });
}

template <class T>
T scalar_from(nb::handle value, std::string_view expected) {
  T scalar{};
  if (!nb::try_cast(value, scalar)) fail("expected {}, got {:.60}", expected, nb::repr(value).c_str());
  return scalar;
}

inline bool is_plain_scalar(nb::handle value) {
  return value.is_none() || PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr()) ||
         PyBytes_Check(value.ptr());
}

}  // namespace kjit::python
