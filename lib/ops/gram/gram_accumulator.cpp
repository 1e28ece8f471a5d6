#include <kjit/ops/gram_accumulator.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "core/math.hpp"
#include "core/parallel.hpp"
#include "ops/gram/gram.hpp"
#include "ops/gram/gram_file.hpp"
#include "ops/op_impl.hpp"
#include "ops/spec_checks.hpp"
#include "runtime/staging.hpp"

namespace kjit {

extern template class Op<GramSpec>;

namespace {

using Kernels = ops::Definition<GramSpec>;
constexpr int helper_threads = 256;

/// Calls `visit(first, count)` for parts of `items`, each large enough to be worth a thread.
void in_parallel(std::size_t items, std::size_t item_bytes,
                 const std::function<void(std::size_t, std::size_t)>& visit) {
  const std::size_t step = ceil_div(std::size_t{2} << 20U, item_bytes);
  parallel_for(ceil_div(items, step),
               [&](std::size_t part) { visit(part * step, std::min(step, items - part * step)); });
}

}  // namespace

class detail::GramState {
 public:
  GramState(Compiler compiler, Stream stream, int column_count, const std::optional<Pool>& given)
      : columns{column_count},
        context{context_of(compiler, "gram: an accumulator")},
        pool{given.value_or(context.pool())},
        home{std::move(stream)},
        packed{pool.allocate<float>(home, GramAccumulator::bytes_for(columns) / sizeof(float))},
        compiler_{std::move(compiler)} {
    latest_.record(home);
  }

  GramState(const GramState&) = delete;
  GramState& operator=(const GramState&) = delete;
  ~GramState() {
    state_of(context).enter()->StreamWaitEvent.unchecked(home.handle(), state_of(latest_).handle, 0);
  }

  /// While it lives, work on its stream comes after the accumulator's earlier work, and before its later
  /// work.
  class Turn {
   public:
    Turn(const GramState& state, const Stream& stream) : state_{state}, stream_{stream} {
      state_of(state.context).require_same(*state_of(stream).context, "accumulator");
      if (state_of(stream).capturing())
        fail("gram: an accumulator's calls cannot be captured; capture the op instead");
      stream.wait(state.latest_);
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      state_of(state_.context)
          .enter()
          ->EventRecord.unchecked(state_of(state_.latest_).handle, stream_.handle());
    }

   private:
    const GramState& state_;
    const Stream& stream_;
  };

  int device() const noexcept { return context.device().ordinal; }

  Staging& staging() {
    if (!staging_) staging_ = Staging::of(context);
    return *staging_;
  }

  const Gram& op(DType dtype) {
    if (!ops_.contains(dtype))
      ops_.emplace(dtype, Gram::compile(compiler_, {.dtype = dtype, .columns = columns}));
    return ops_.at(dtype);
  }

  /// One of the kernels that every dtype's op has.
  const Kernel& kernel(Kernels::KernelIndex index) {
    return state_of(op(ops_.empty() ? DType::bf16 : ops_.begin()->first)).kernels[index];
  }

  void add_from_host(const Stream& stream, const ConstTensorView& x, ops::FlatRows batch) {
    const Gram& gram = op(x.dtype);
    const std::size_t row_bytes = columns * size_of(x.dtype);
    const std::int64_t stride_bytes = batch.stride * static_cast<std::int64_t>(size_of(x.dtype));
    const auto gather = [&](std::size_t first, std::size_t count, std::byte* chunk) {
      const auto* source =
          static_cast<const std::byte*>(x.data) + static_cast<std::int64_t>(first) * stride_bytes;
      in_parallel(count, row_bytes, [&](std::size_t begin, std::size_t size) {
        for (std::size_t row = begin; row < begin + size; ++row) {
          std::memcpy(chunk + row * row_bytes, source + static_cast<std::int64_t>(row) * stride_bytes,
                      row_bytes);
        }
      });
    };
    staging().upload(
        stream, batch.count, row_bytes, gather,
        [&](std::size_t /*first*/, std::size_t count, std::byte* chunk) {
          gram.execute(stream, {.x = {chunk, x.dtype, device(), {count, columns}}, .packed = packed});
          rows += static_cast<std::int64_t>(count);
        });
  }

  /// A value that is not finite always spoils its own column's element of the diagonal.
  void require_finite(const Stream& stream) {
    auto diagonal = context.pool().allocate<float>(stream, columns);
    kernel(Kernels::diagonal_kernel)
        .launch(stream, {.grid = ceil_div(columns, helper_threads), .block = helper_threads}, packed.data(),
                diagonal.data());
    const std::vector<float> values = diagonal.to_host(stream);
    const auto bad = std::ranges::find_if_not(values, [](float value) { return std::isfinite(value); });
    if (bad == values.end()) return;
    fail(
        "gram: H is not finite: column {} of a batch held a NaN or an infinity, or its squares overflowed "
        "f32",
        bad - values.begin());
  }

  void require_rows(std::int64_t first, std::int64_t count) const {
    if (first < 0 || count > columns - first)
      fail("gram: out: H has {} rows, so not {} from row {} on", columns, count, first);
  }

  void expand(const Stream& stream, std::size_t first, std::size_t count, void* full, std::int64_t stride) {
    constexpr int size = device::gram_block_size;
    const LaunchConfig config{.grid = {ceil_div(columns, size), ceil_div(static_cast<int>(count), size)},
                              .block = {size, helper_threads / size}};
    kernel(Kernels::expand_kernel)
        .launch(stream, config, packed.data(), static_cast<int>(first), static_cast<int>(count), full,
                stride);
  }

  int columns;
  std::int64_t rows = 0;
  Context context;
  Pool pool;
  Stream home;  // in whose order `packed` is freed
  Buffer<float> packed;

 private:
  Compiler compiler_;
  Event latest_{context};
  std::map<DType, Gram> ops_;
  std::shared_ptr<Staging> staging_;
};

using detail::GramState;

std::size_t GramAccumulator::bytes_for(int columns) {
  ops::require_range("gram: columns", columns, 1, ops::max_features);
  return ops::packed_elements(columns) * sizeof(float);
}

GramAccumulator::GramAccumulator(const Compiler& compiler, const Stream& stream, int columns,
                                 const std::optional<Pool>& pool) {
  try {
    state_ = std::make_unique<GramState>(compiler, stream, columns, pool);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory{error.code(), fmt::format("gram: an accumulator of {} columns does not fit: {}",
                                                columns, error.what())};
  }
  reset(stream);
}

GramAccumulator::GramAccumulator(GramAccumulator&& other) noexcept = default;
GramAccumulator& GramAccumulator::operator=(GramAccumulator&& other) noexcept = default;
GramAccumulator::~GramAccumulator() = default;

GramState& GramAccumulator::state() const {
  if (!state_) fail("gram: this accumulator has been taken, released or moved from");
  return *state_;
}

int GramAccumulator::columns() const { return state().columns; }
std::int64_t GramAccumulator::rows() const { return state().rows; }

void GramAccumulator::set_rows(std::int64_t rows) {
  if (rows < 0 || rows > ops::max_gram_rows)
    fail("gram: rows: expected 0 to {}, got {}", ops::max_gram_rows, rows);
  state().rows = rows;
}

void GramAccumulator::add(const Stream& stream, const ConstTensorView& x) {
  GramState& self = state();
  const GramState::Turn turn{self, stream};
  const ops::FlatRows batch = blaming("gram", [&] {
    ops::TensorChecker check{x.device == host_device ? host_device : self.device(), x.dtype};
    check.require("x", x, ops::with_width("x", x, self.columns));
    ops::require_dtype("x", x.dtype);
    return ops::flatten_rows("x", x);
  });
  if (batch.count == 0) return;
  if (x.device == host_device) return self.add_from_host(stream, x, batch);
  self.op(x.dtype).execute(stream, {.x = x, .packed = self.packed});
  self.rows += batch.count;
}

void GramAccumulator::merge(const Stream& stream, const GramAccumulator& other) {
  GramState& self = state();
  GramState& source = other.state();
  if (source.columns != self.columns)
    fail("gram: cannot merge {} columns into {}", source.columns, self.columns);
  const GramState::Turn turn{self, stream};
  const GramState::Turn source_turn{source, stream};
  source.require_finite(stream);
  set_rows(self.rows + source.rows);
  const LaunchConfig config{.grid = ceil_div(ops::packed_elements(self.columns), helper_threads),
                            .block = helper_threads};
  source.kernel(Kernels::merge_kernel).launch(stream, config, self.packed.data(), source.packed.data());
}

void GramAccumulator::reset(const Stream& stream) {
  GramState& self = state();
  const GramState::Turn turn{self, stream};
  stream.fill(self.packed.data(), std::byte{0}, self.packed.bytes());
  self.rows = 0;
}

void GramAccumulator::read(const Stream& stream, std::span<double> out, int first_row) const {
  GramState& self = state();
  const auto width = static_cast<std::size_t>(self.columns);
  if (out.size() % width != 0)
    fail("gram: out: expected whole rows of {} elements, got {}", width, out.size());
  self.require_rows(first_row, static_cast<std::int64_t>(out.size() / width));
  const GramState::Turn turn{self, stream};
  self.require_finite(stream);
  const auto expand = [&](std::size_t first, std::size_t count, std::byte* chunk) {
    self.expand(stream, first_row + first, count, chunk, self.columns);
  };
  self.staging().download(
      stream, out.size() / width, width * sizeof(float), expand,
      [&](std::size_t first, std::size_t count, std::byte* chunk) {
        in_parallel(count * width, sizeof(float), [&](std::size_t begin, std::size_t size) {
          std::copy_n(reinterpret_cast<const float*>(chunk) + begin, size, &out[first * width + begin]);
        });
      });
}

void GramAccumulator::read(const Stream& stream, const TensorView& out, int first_row) const {
  GramState& self = state();
  blaming("gram", [&] {
    ops::TensorChecker{self.device(), DType::f32}.require(
        "out", out, {ops::TensorChecker::extent("out", out, 0), self.columns});
  });
  self.require_rows(first_row, out.shape[0]);
  const GramState::Turn turn{self, stream};
  self.require_finite(stream);
  self.expand(stream, first_row, out.shape[0], out.data, out.strides[0]);
}

TensorView GramAccumulator::packed(const Stream& stream) {
  const GramState::Turn turn{state(), stream};
  return state().packed;
}

void GramAccumulator::take(const Stream& stream, std::span<double> out) {
  const auto size = static_cast<std::size_t>(columns()) * columns();
  if (out.size() != size) fail("gram: out: expected all {} elements of H, got {}", size, out.size());
  read(stream, out);
  const Pool pool = state_->pool;
  const Stream home = state_->home;
  state_.reset();
  home.synchronize();
  pool.trim();
}

Buffer<float> GramAccumulator::release(const Stream& stream) {
  {
    const GramState::Turn turn{state(), stream};
    state_->require_finite(stream);
  }
  return std::move(std::exchange(state_, nullptr)->packed);
}

void GramAccumulator::save(const Stream& stream, const fs::path& path) const {
  GramState& self = state();
  const GramState::Turn turn{self, stream};
  self.require_finite(stream);
  const auto fetch = [&](std::size_t first, std::size_t count, std::byte* chunk) {
    stream.copy(chunk, self.packed.data() + first, count * sizeof(float));
  };
  ops::GramFile::write(path, self.columns, self.rows, [&](const ByteSink& sink) {
    self.staging().download(stream, self.packed.size(), sizeof(float), fetch,
                            [&](std::size_t /*first*/, std::size_t count, std::byte* chunk) {
                              sink({chunk, count * sizeof(float)});
                            });
  });
}

GramAccumulator GramAccumulator::load(const Compiler& compiler, const Stream& stream, const fs::path& path,
                                      const std::optional<Pool>& pool) {
  const ops::GramFile file{path};
  GramAccumulator loaded{compiler, stream, file.columns(), pool};
  GramState& self = loaded.state();
  self.rows = file.rows();
  const auto read = [&](std::size_t first, std::size_t count, std::byte* chunk) {
    file.read(first, {reinterpret_cast<float*>(chunk), count});
  };
  const GramState::Turn turn{self, stream};
  self.staging().upload(stream, self.packed.size(), sizeof(float), read,
                        [&](std::size_t first, std::size_t count, std::byte* chunk) {
                          stream.copy(self.packed.data() + first, chunk, count * sizeof(float));
                        });
  return loaded;
}

}  // namespace kjit
