#include "gram.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/unique_ptr.h>

namespace kjit::python {
namespace {

using Path = std::filesystem::path;

void read_to_host(NativeGram& self, std::uintptr_t stream, nb::handle out, int first_row) {
  nb::ndarray<double, nb::ndim<2>, nb::c_contig, nb::device::cpu> rows;
  if (!nb::try_cast(out, rows, false))
    fail("gram: out: on the host, expected a writable, contiguous matrix of float64");
  self.on(stream, [&](auto& gram, const Stream& s) {
    if (std::cmp_not_equal(rows.shape(1), gram.columns()))
      fail("gram: out: expected {} columns, got {}", gram.columns(), rows.shape(1));
    gram.read(s, std::span{rows.data(), rows.size()}, first_row);
  });
}

}  // namespace

void bind_gram(nb::module_& module) {
  using Handle = std::uintptr_t;
  nb::class_<NativeGram>(module, "Gram")
      .def_static("bytes_for", GramAccumulator::bytes_for)
      .def_static(
          "create",
          [](Compilers& compilers, int device, int columns) {
            return std::make_unique<NativeGram>(
                device, GramAccumulator{compilers.for_device(device), stream_on(device), columns});
          },
          WithoutGil{})
      .def_static(
          "load",
          [](Compilers& compilers, int device, const Path& path) {
            return std::make_unique<NativeGram>(
                device, GramAccumulator::load(compilers.for_device(device), stream_on(device), path));
          },
          WithoutGil{})
      .def_ro("device", &NativeGram::device)
      .def_prop_ro(
          "columns",
          [](NativeGram& self) { return self.on(0, [](auto& gram, auto&&) { return gram.columns(); }); })
      .def_prop_rw(
          "rows", [](NativeGram& self) { return self.on(0, [](auto& gram, auto&&) { return gram.rows(); }); },
          [](NativeGram& self, std::int64_t rows) {
            self.on(0, [&](auto& gram, auto&&) { gram.set_rows(rows); });
          })
      .def(
          "add",
          [](NativeGram& self, Handle stream, nb::handle x) {
            self.on(stream, [view = tensor_from("gram: x", x, false)](auto& gram, const Stream& s) {
              gram.add(s, view);
            });
          },
          nb::arg{}, nb::arg{}.none())
      .def("merge", &NativeGram::merge)
      .def("reset",
           [](NativeGram& self, Handle stream) {
             self.on(stream, [](auto& gram, const Stream& s) { gram.reset(s); });
           })
      .def("read_to_host", read_to_host)
      .def("read_to_device",
           [](NativeGram& self, Handle stream, nb::handle out, int first_row) {
             self.on(stream, [&, view = tensor_from("gram: out", out, true)](auto& gram, const Stream& s) {
               gram.read(s, view, first_row);
             });
           })
      .def("address",
           [](NativeGram& self, Handle stream) {
             return self.on(stream, [](auto& gram, const Stream& s) {
               return reinterpret_cast<Handle>(gram.packed(s).data);
             });
           })
      .def("save", [](NativeGram& self, Handle stream, const Path& path) {
        self.on(stream, [&](auto& gram, const Stream& s) { gram.save(s, path); });
      });
}

}  // namespace kjit::python
