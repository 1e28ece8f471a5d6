#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/unique_ptr.h>

#include <kjit/ops/gram_accumulator.hpp>

#include "bindings.hpp"
#include "core/log.hpp"

namespace kjit::python {
namespace {

using Path = std::filesystem::path;

Stream stream_on(int device, std::uintptr_t handle = 0) { return stream_for(device, handle, {}); }

TensorView tensor_from(std::string_view name, nb::handle value, bool written) {
  return blaming(name, [&] {
    if (!TensorReader::can_read(value)) fail("expected a tensor, got {}", nb::inst_name(value).c_str());
    return TensorReader{}.read(value, written);
  });
}

class NativeGram {
 public:
  NativeGram(int ordinal, GramAccumulator accumulator)
      : device{ordinal}, accumulator_{std::move(accumulator)} {}

  /// Other libraries cannot take memory from kjit's pool, so it goes back to the device.
  ~NativeGram() try {
    accumulator_.reset();
    stream_on(device).synchronize();
    context_of(device).pool().trim();
  } catch (const std::exception& error) {
    log::warn("gram: {}", error.what());
    return;
  }

  /// Calls `use(accumulator, stream)` without the GIL, one thread at a time.
  template <class Use>
  auto on(std::uintptr_t stream, const Use& use) {
    const nb::gil_scoped_release released;
    const std::scoped_lock lock{mutex_};
    return use(*accumulator_, stream_on(device, stream));
  }

  void merge(std::uintptr_t stream, NativeGram& other) {
    const nb::gil_scoped_release released;
    const std::scoped_lock lock{mutex_, other.mutex_};
    accumulator_->merge(stream_on(device, stream), *other.accumulator_);
  }

  const int device;

 private:
  std::recursive_mutex mutex_;
  std::optional<GramAccumulator> accumulator_;
};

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
