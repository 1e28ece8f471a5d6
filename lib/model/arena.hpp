#pragma once

#include <kjit/runtime/context.hpp>

namespace kjit::models {

/// Device tensors that are allocated together, so that they fit or fail as one, and a stream for their work.
class Arena {
 public:
  explicit Arena(const Context& gpu) : Arena{gpu, Stream{gpu}} {}
  Arena(Context gpu, Stream its_stream) : context{std::move(gpu)}, stream{std::move(its_stream)} {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Gives the memory back to the device, since the pool would keep it from other processes.
  ~Arena();

  /// The view must stay where it is until `allocate` has given it its data.
  void add(TensorView& view, DType dtype, const Dims& shape);

  /// Uninitialised. Throws OutOfMemory, naming `what` does not fit.
  void allocate(std::string_view what);

  /// The same, for memory with a life of its own.
  Buffer<std::byte> buffer(std::int64_t bytes, std::string_view what) const;

  /// That `allocate` has taken.
  std::int64_t bytes() const { return bytes_; }

  const Context context;
  const Stream stream;

 private:
  std::vector<TensorView*> waiting_;
  std::vector<Buffer<std::byte>> buffers_;
  std::int64_t bytes_ = 0;
};

inline std::int64_t bytes_of(const TensorView& view) { return view.shape.elements() * size_of(view.dtype); }

/// The start of a tensor's memory, under another shape.
inline TensorView shaped(const TensorView& view, const Dims& shape) {
  return {view.data, view.dtype, view.device, shape};
}

}  // namespace kjit::models
