// Reads other libraries' tensors through DLPack, without copying or owning them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>

#include "core/dlpack.hpp"

namespace kjit::python {

namespace nb = nanobind;

struct ExchangeApi;

/// Reads one call's tensors, and notes where they are.
class TensorReader {
 public:
  /// Whether `value` is a capsule, or has DLPack's C interface. Others must be exported in Python first.
  static bool can_read(nb::handle value);

  TensorView read(nb::handle value, bool written) { return view_of(read_any(value, written)); }

  /// Of any dtype.
  kjit_tensor read_any(nb::handle value, bool written);

  /// The GPU of the first tensor that is on one.
  std::optional<int> device() const noexcept { return device_; }

  /// The stream that the tensors' library is now using on that GPU, or null for the default one.
  void* current_stream() const;

 private:
  const ExchangeApi* api_ = nullptr;
  std::optional<int> device_;
};

/// For another library to read in place. It keeps `owner` alive.
nb::ndarray<> share(const ConstTensorView& view, nb::handle owner);

}  // namespace kjit::python
