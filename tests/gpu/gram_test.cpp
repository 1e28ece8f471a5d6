#include <limits>

#include "support/gpu.hpp"

namespace kjit::test {
namespace {

constexpr double bound = 2e-6;
constexpr int calibration_rows = 32768;

constexpr const char* oracle_source = R"(
#include <kjit/common/types.cuh>
using namespace kjit::device;
using T = Config::Element;

extern "C" __global__ void fill(T* x, int columns, float mean, float outlier) {
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    const u64 index = u64{blockIdx.x} * columns + column;
    u64 bits = index + 1;
    for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
    const float noise = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24F)) * cospif((bits >> 16 & 0xffffff) * 0x1p-23F);
    x[index] = from_float<T>((mean + noise) * (column % 61 == 7 ? outlier : 1));
  }
}

extern "C" __global__ void multiply(const T* x, int rows, int columns, int first, double* h) {
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    double sum = 0;
    for (i64 row = 0; row < rows; ++row) {
      sum += double{to_float(x[row * columns + first + blockIdx.x])} * to_float(x[row * columns + column]);
    }
    h[i64{blockIdx.x} * columns + column] = sum;
  }
})";

struct Distribution {
  float mean = 0;
  float outlier = 1;
};

/// The relative Frobenius error; with `unit_diagonal`, of both matrices scaled by the exact one's diagonal.
double error_of(const std::vector<double>& got, const std::vector<double>& exact,
                bool unit_diagonal = false) {
  REQUIRE(got.size() == exact.size());
  const auto side = static_cast<std::size_t>(std::sqrt(exact.size()));
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const double weight =
        unit_diagonal ? 1 / (exact[i / side * (side + 1)] * exact[i % side * (side + 1)]) : 1;
    error += weight * (got[i] - exact[i]) * (got[i] - exact[i]);
    norm += weight * exact[i] * exact[i];
  }
  return std::sqrt(error / norm);
}

class Calibration : public Gpu {
 public:
  DeviceTensor batch(DType dtype, int rows, int columns, Distribution distribution = {}) const {
    DeviceTensor x = output(dtype, {rows, columns});
    oracle(dtype, "fill")
        .launch(stream, {.grid = rows, .block = 256}, x.data, columns, distribution.mean,
                distribution.outlier);
    return x;
  }

  /// `count` rows of XᵀX in float64; all by default.
  std::vector<double> exact(const ConstTensorView& x, int first = 0, int count = 0) const {
    const auto columns = static_cast<int>(x.shape[1]);
    if (count == 0) count = columns;
    auto h = context.pool().allocate<double>(stream, {count, columns});
    oracle(x.dtype, "multiply")
        .launch(stream, {.grid = count, .block = 1024}, x.data, static_cast<int>(x.shape[0]), columns, first,
                h.data());
    return h.to_host(stream);
  }

  GramAccumulator accumulate(const ConstTensorView& x, std::int64_t batch_rows = calibration_rows) const {
    GramAccumulator gram{compiler, stream, static_cast<int>(x.shape[1])};
    for (std::int64_t row = 0; row < x.shape[0]; row += batch_rows)
      gram.add(stream, x.slice(0, row, std::min(row + batch_rows, x.shape[0])));
    return gram;
  }

  std::vector<double> read(const GramAccumulator& gram, int first = 0, int count = 0) const {
    std::vector<double> h(static_cast<std::size_t>(count == 0 ? gram.columns() : count) * gram.columns());
    gram.read(stream, h, first);
    return h;
  }

 private:
  Kernel oracle(DType dtype, std::string_view name) const {
    return compiler
        .compile({.name = "oracle.cu", .source = oracle_source, .config = Config{}.set("Element", dtype)})
        .kernel(name);
  }
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Calibration, "a long calibration stays close to float64") {
  // The wider has a tile for every multiprocessor, so that no block's rows are split.
  for (const int columns : {65, 2048}) {
    for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
      double worst = 0;
      for (const Distribution distribution : {Distribution{}, {.mean = 3}, {.outlier = 1000}}) {
        const DeviceTensor x = batch(dtype, calibration_rows, columns, distribution);
        const std::vector<double> expected = exact(x);
        for (const int batch_rows : {calibration_rows, 1000, 128}) {
          const double error = error_of(read(accumulate(x, batch_rows)), expected, distribution.outlier > 1);
          CHECK(error < bound);
          worst = std::max(worst, error);
        }
      }
      MESSAGE(fmt::format("{} columns of {}: {:.2g}", columns, to_string(dtype), worst));
    }
  }
}

TEST_CASE_FIXTURE(Calibration, "any width gives a symmetric H, with the same bits each time") {
  for (const int columns : {1, 63, 65, 4097}) {
    for (const DType dtype : {DType::bf16, DType::f32}) {
      CAPTURE(columns);
      const DeviceTensor x = batch(dtype, 300, columns);
      const std::vector<double> h = read(accumulate(x));
      CHECK(error_of(h, exact(x)) < bound);
      CHECK((h == read(accumulate(x))));
      std::vector<double> transposed(h.size());
      for (std::size_t i = 0; i < h.size(); ++i) transposed[i % columns * columns + i / columns] = h[i];
      CHECK((h == transposed));
    }
  }
}

TEST_CASE_FIXTURE(Calibration, "a huge H is right past 2^31 entries") {
  constexpr int columns = 70000;
  const DeviceTensor x = batch(DType::bf16, 130, columns);
  const GramAccumulator gram = accumulate(x);
  for (const int first : {0, 35000, 45500, columns - 200})
    CHECK(error_of(read(gram, first, 200), exact(x, first, 200)) < bound);
}

TEST_CASE_FIXTURE(Calibration, "f32 columns keep their accuracy at any scale") {
  const auto scaled = [](std::int64_t index, double noise) {
    return std::ldexp(noise, static_cast<int>(index % 10) * 10 - 45);
  };
  const DeviceTensor x = random(DType::f32, {500, 10}, scaled);
  CHECK(error_of(read(accumulate(x)), exact(x), true) < bound);
}

TEST_CASE_FIXTURE(Calibration, "host batches of many chunks match, strided ones too") {
  constexpr int rows = 30000;
  constexpr int columns = 1000;
  const DeviceTensor x = batch(DType::f32, rows, columns);
  const std::vector<std::byte> bytes = x.memory.to_host(stream);
  const ConstTensorView on_host{bytes.data(), DType::f32, host_device, x.shape};
  const GramAccumulator gram = accumulate(on_host);
  CHECK(gram.rows() == rows);
  CHECK(error_of(read(gram), exact(x)) < bound);
  CHECK(error_of(read(accumulate(on_host.slice(1, 3, 66))), read(accumulate(x.slice(1, 3, 66)))) < bound);
}

TEST_CASE_FIXTURE(Calibration, "an accumulator merges, resets, and is read in every way") {
  constexpr int columns = 65;
  const DeviceTensor x = batch(DType::f16, 500, columns);
  GramAccumulator gram = accumulate(x.slice(0, 0, 200));
  const std::vector<double> early = read(gram);
  gram.add(stream, x.slice(0, 0, 0));
  CHECK((read(gram) == early));

  gram.merge(Stream{context}, accumulate(x.slice(0, 200, 500)));
  CHECK(gram.rows() == 500);
  const std::vector<double> h = read(gram);
  CHECK(error_of(h, exact(x)) < bound);

  const DeviceTensor on_device = output(DType::f32, {40, columns});
  gram.read(stream, on_device, 25);
  CHECK((values_of(on_device) == read(gram, 25, 40)));

  const std::vector<float> packed = gram.release(stream).to_host(stream);
  REQUIRE(packed.size() * sizeof(float) == GramAccumulator::bytes_for(columns));
  CHECK(packed[9 * (2 * columns - 9 + 1) / 2 + 2] == h[9 * columns + 11]);
  CHECK_ERROR(InvalidArgument, "has been taken, released", gram.rows());

  const Pool pool{context};
  gram = GramAccumulator{compiler, stream, columns, pool};
  gram.add(stream, x);
  gram.reset(stream);
  gram.add(stream, x.slice(0, 0, 200));
  CHECK(gram.rows() == 200);
  std::vector<double> taken(h.size());
  gram.take(stream, taken);
  CHECK((taken == early));
  CHECK(pool.reserved_bytes() == 0);
}

TEST_CASE_FIXTURE(Calibration, "a saved calibration resumes with the same bits") {
  const TempDir folder;
  const DeviceTensor x = batch(DType::bf16, 256, 4097);
  accumulate(x.slice(0, 0, 128)).save(stream, folder / "h");
  GramAccumulator resumed = GramAccumulator::load(compiler, stream, folder / "h");
  resumed.add(stream, x.slice(0, 128, 256));
  CHECK(resumed.rows() == 256);
  CHECK((read(resumed) == read(accumulate(x, 128))));
}

TEST_CASE_FIXTURE(Calibration, "a Gram file of version 1 loads") {
  const auto gram = GramAccumulator::load(compiler, stream, build_dir() / "fixtures/gram-1.safetensors");
  CHECK(gram.rows() == 2);
  CHECK(read(gram) == std::vector<double>{17, 22, 27, 22, 29, 36, 27, 36, 45});
}

TEST_CASE_FIXTURE(Calibration, "errors name their cause and leave accumulators as they were") {
  const TempDir folder;
  GramAccumulator gram = accumulate(batch(DType::bf16, 100, 65));
  const std::vector<double> before = read(gram);
  gram.save(stream, folder / "h");
  const std::string saved = read_text(folder / "h");

  CHECK_ERROR(OutOfMemory, "an accumulator of 1000000 columns does not fit",
              GramAccumulator{compiler, stream, 1000000});
  CHECK_ERROR(InvalidArgument, "x: expected shape [5, 65], got [5, 63]",
              gram.add(stream, batch(DType::bf16, 5, 63)));
  CHECK_ERROR(InvalidArgument, "i32", gram.add(stream, output(DType::i32, {5, 65})));
  CHECK_ERROR(InvalidArgument, "cannot merge 63 columns into 65", gram.merge(stream, {compiler, stream, 63}));
  CHECK_ERROR(InvalidArgument, "not 10 from row 60 on", read(gram, 60, 10));
  CHECK_ERROR(
      InvalidArgument, "truncated",
      GramAccumulator::load(compiler, stream, folder.write("cut", saved.substr(0, saved.size() - 1))));
  CHECK_ERROR(InvalidArgument, "cannot be captured", Graph::capture(stream, [&] { gram.reset(stream); }));

  for (const DType dtype : {DType::bf16, DType::f32}) {
    for (const double bad : {std::nan(""), -std::numeric_limits<double>::infinity(), 1e30}) {
      const auto with_bad = [bad](std::int64_t index, double noise) {
        return index == 3 * 65 + 41 ? bad : noise;
      };
      const GramAccumulator spoiled = accumulate(random(dtype, {9, 65}, with_bad));
      CHECK_ERROR(InvalidArgument, "not finite: column 41", read(spoiled));
      CHECK_ERROR(InvalidArgument, "not finite", spoiled.save(stream, folder / "h"));
      CHECK_ERROR(InvalidArgument, "not finite", gram.merge(stream, spoiled));
    }
  }
  CHECK(read_text(folder / "h") == saved);
  CHECK(gram.rows() == 100);
  CHECK((read(gram) == before));
}

TEST_SUITE_END();

}  // namespace kjit::test
