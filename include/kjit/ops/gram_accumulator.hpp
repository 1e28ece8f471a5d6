#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>

#include <kjit/runtime/compiler.hpp>

namespace kjit {

namespace detail {
class GramState;
}

/// H = the sum of XᵀX over batches X, kept on the GPU as the `gram` op packs it.
///
/// Calls take effect in the order in which they are made, whatever their streams. They must not be captured,
/// nor made on one accumulator from two threads at once. Those that read H wait for the stream, and throw
/// InvalidArgument if a batch was not finite.
class KJIT_API GramAccumulator {
 public:
  /// The device memory that H takes.
  static std::size_t bytes_for(int columns);

  /// H = 0, in a Buffer that is allocated on `stream` from `pool` or the Context's. Throws OutOfMemory.
  GramAccumulator(const Compiler& compiler, const Stream& stream, int columns,
                  const std::optional<Pool>& pool = {});

  /// As `save` left it.
  static GramAccumulator load(const Compiler& compiler, const Stream& stream,
                              const std::filesystem::path& path, const std::optional<Pool>& pool = {});

  GramAccumulator(GramAccumulator&& other) noexcept;
  GramAccumulator& operator=(GramAccumulator&& other) noexcept;
  ~GramAccumulator();

  int columns() const;

  /// How many rows have been added.
  std::int64_t rows() const;

  /// For when H was changed through `packed`, as by an all-reduce.
  void set_rows(std::int64_t rows);

  /// x is [..., columns] of bf16, f16 or f32; the first batch of each dtype compiles its kernel. If x is on
  /// the host, it may be reused as soon as this returns.
  void add(const Stream& stream, const ConstTensorView& x);

  /// Adds the H and the rows of another on the same GPU.
  void merge(const Stream& stream, const GramAccumulator& other);

  void reset(const Stream& stream);

  /// Whole rows of the symmetric H from `first_row` on, as many as fill `out` on the host.
  void read(const Stream& stream, std::span<double> out, int first_row = 0) const;

  /// The same into [rows, columns] of f32 on the GPU.
  void read(const Stream& stream, const TensorView& out, int first_row = 0) const;

  /// H itself, up to date for work queued on `stream`. It is not checked for being finite.
  TensorView packed(const Stream& stream);

  /// Writes a safetensors file. If that fails, any old file stays as it was.
  void save(const Stream& stream, const std::filesystem::path& path) const;

  // These two end the accumulator, unless they throw.

  /// Reads all of H, and gives its memory back to the device.
  void take(const Stream& stream, std::span<double> out);

  /// Hands over the packed H.
  Buffer<float> release(const Stream& stream);

 private:
  detail::GramState& state() const;

  std::unique_ptr<detail::GramState> state_;
};

}  // namespace kjit
