#include <nanobind/ndarray.h>

#include <cstring>

#include "bindings.hpp"
#include "model/arena.hpp"
#include "model/tensor_parallel/nccl_link.hpp"

namespace kjit::python {
namespace {

/// `function(bytes, dtype)` sums on the host, so a GPU's values go there and back.
Ranks::Sum sum_from(nb::object function) {
  return [held = share_with_threads(std::move(function))](const TensorView& values, const Stream* stream) {
    const auto size = static_cast<std::size_t>(models::bytes_of(values));
    std::vector<char> staged(stream != nullptr ? size : 0);
    if (stream != nullptr) {
      stream->copy(staged.data(), values.data, size);
      stream->synchronize();
    }
    {
      const nb::gil_scoped_acquire gil;
      try {
        char* bytes = stream != nullptr ? staged.data() : static_cast<char*>(values.data);
        (*held)(nb::steal(PyMemoryView_FromMemory(bytes, static_cast<Py_ssize_t>(size), PyBUF_WRITE)),
                std::string{to_string(values.dtype)});
      } catch (const nb::python_error& error) {
        fail<Error>("the ranks are cut off, as when one has died: {}", nb::repr(error.value()).c_str());
      }
    }
    if (stream != nullptr) stream->copy(values.data, staged.data(), size);
  };
}

}  // namespace

void bind_ranks(nb::module_& module) {
  nb::class_<Ranks>(module, "Ranks")
      .def("__init__",
           [](Ranks* self, int rank, int count, nb::object sum) {
             new (self) Ranks{rank, count, sum_from(std::move(sum))};
           })
      .def_static(
          "nccl",
          [](int device, int rank, int count, const nb::bytes& bytes, nb::object on_host) {
            NcclId id;
            std::memcpy(id.bytes.data(), bytes.c_str(), std::min(bytes.size(), id.bytes.size()));
            const Ranks::Sum sum = on_host.is_none() ? Ranks::Sum{} : sum_from(std::move(on_host));
            return without_gil([&] { return Ranks::nccl(context_of(device), rank, count, id, sum); });
          },
          nb::arg{}, nb::arg{}, nb::arg{}, nb::arg{}, nb::arg{}.none());
  module.def("nccl_id", [] {
    const NcclId id = without_gil(NcclId::make);
    return nb::bytes{id.bytes.data(), id.bytes.size()};
  });
  module.def("rank_patience", [] { return models::rank_patience().count(); });
}

}  // namespace kjit::python
