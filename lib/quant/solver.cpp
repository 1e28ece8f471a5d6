#include "quant/solver.hpp"

#include <dlfcn.h>

#include <array>

#include "core/fail.hpp"
#include "jit/toolkit.hpp"
#include "runtime/resource.hpp"

namespace kjit::quant {
namespace {

// Declared here, as in cublas_api.h and cusolverDn.h, so that kjit builds without those.
using Handle = void*;
enum Constant : int {
  plain = 0,
  transposed = 1,
  lower = 0,
  left = 0,
  any_diagonal = 0,
  real_f32 = 0,
  real_bf16 = 14,
  compute_f32 = 68,
  any_algorithm = -1
};

class Library {
 public:
  /// A copy that the process already has comes first, so that it is shared with PyTorch.
  Library(const char* title, std::string_view of_cuda_13, std::string_view of_cuda_12) {
    const std::array both{of_cuda_13, of_cuda_12};
    const auto names = std::span{both}.subspan(driver::major_version() == 12 ? 1 : 0);
    for (const std::string_view name : names) {
      if (handle_ == nullptr) handle_ = ::dlopen(std::string{name}.c_str(), RTLD_NOW | RTLD_NOLOAD);
    }
    if (handle_ != nullptr) return;
    const std::vector<fs::path> paths = jit::find_libraries(names);
    if (paths.empty()) {
      fail<Unavailable>(
          "gptq: {} was not found ({}). Install it with a CUDA toolkit or PyTorch, or set CUDA_HOME", title,
          names[0]);
    }
    handle_ = ::dlopen(paths[0].c_str(), RTLD_NOW);
    if (handle_ == nullptr) fail<Unavailable>("gptq: {} could not be loaded: {}", title, ::dlerror());
  }

  template <class... Parameters>
  class Function {
   public:
    Function(const Library& library, const char* name)
        : name_{name}, unchecked{reinterpret_cast<int (*)(Parameters...)>(::dlsym(library.handle_, name))} {
      if (unchecked == nullptr) fail<Unavailable>("gptq: the library lacks {}", name);
    }

    void operator()(Parameters... arguments) const {
      if (const int status = unchecked(arguments...); status != 0)
        fail<Error>("gptq: {} failed with status {}", name_, status);
    }

   private:
    const char* name_;

   public:
    int (*const unchecked)(Parameters...);
  };

 private:
  void* handle_ = nullptr;
};

template <class... Parameters>
using Function = Library::Function<Parameters...>;

struct Api {
  Library blas{"cuBLAS", "libcublas.so.13", "libcublas.so.12"};
  Function<Handle*> create_blas{blas, "cublasCreate_v2"};
  Function<Handle> destroy_blas{blas, "cublasDestroy_v2"};
  Function<Handle, CUstream> set_blas_stream{blas, "cublasSetStream_v2"};
  Function<Handle, int, int, int, int, int, const float*, const float*, int, const float*, int, const float*,
           float*, int>
      gemm{blas, "cublasSgemm_v2"};
  Function<Handle, int, int, int, int, int, const void*, const void*, int, int, const void*, int, int,
           const void*, void*, int, int, int, int>
      mixed_gemm{blas, "cublasGemmEx"};
  Function<Handle, int, int, int, int, int, int, const float*, const float*, int, float*, int> trsm{
      blas, "cublasStrsm_v2"};

  Library solver{"cuSOLVER", "libcusolver.so.12", "libcusolver.so.11"};
  Function<Handle*> create_solver{solver, "cusolverDnCreate"};
  Function<Handle> destroy_solver{solver, "cusolverDnDestroy"};
  Function<Handle, CUstream> set_solver_stream{solver, "cusolverDnSetStream"};
  Function<Handle, void*, int, std::int64_t, int, void*, std::int64_t, int, std::size_t*, std::size_t*>
      potrf_bytes{solver, "cusolverDnXpotrf_bufferSize"};
  Function<Handle, void*, int, std::int64_t, int, void*, std::int64_t, int, void*, std::size_t, void*,
           std::size_t, int*>
      potrf{solver, "cusolverDnXpotrf"};
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

}  // namespace

Solver::Solver(Context context) : context_{std::move(context)} {
  const auto scope = state_of(context_).enter();
  api().create_blas(&blas_);
  try {
    api().create_solver(&solver_);
  } catch (const Error&) {
    api().destroy_blas.unchecked(blas_);
    throw;
  }
}

Solver::~Solver() {
  const auto scope = state_of(context_).enter();
  api().destroy_solver.unchecked(solver_);
  api().destroy_blas.unchecked(blas_);
}

bool Solver::factor(const Stream& stream, float* matrix, int size) const {
  const auto scope = state_of(context_).enter();
  std::size_t device_bytes = 0;
  std::size_t host_bytes = 0;
  api().set_solver_stream(solver_, stream.handle());
  api().potrf_bytes(solver_, nullptr, lower, size, real_f32, matrix, size, real_f32, &device_bytes,
                    &host_bytes);
  auto on_device = context_.pool().allocate<std::byte>(stream, device_bytes);
  std::vector<std::byte> on_host(host_bytes);
  auto failed_column = context_.pool().allocate<int>(stream, 1);
  api().potrf(solver_, nullptr, lower, size, real_f32, matrix, size, real_f32, on_device.data(), device_bytes,
              on_host.data(), host_bytes, failed_column.data());
  return failed_column.to_host(stream)[0] == 0;
}

void Solver::multiply(const Stream& stream, Columns a, Columns b, int depth, Columns c, bool add) const {
  const auto scope = state_of(context_).enter();
  const float one = 1;
  const float kept = add ? 1 : 0;
  api().set_blas_stream(blas_, stream.handle());
  api().gemm(blas_, transposed, plain, a.count, b.count, depth, &one, a.data, a.stride, b.data, b.stride,
             &kept, c.data, c.stride);
}

void Solver::solve(const Stream& stream, const float* factor, int size, Columns b) const {
  const auto scope = state_of(context_).enter();
  const float one = 1;
  api().set_blas_stream(blas_, stream.handle());
  for (const int form : {plain, transposed})
    api().trsm(blas_, left, lower, form, any_diagonal, size, b.count, &one, factor, size, b.data, b.stride);
}

void Solver::add_products(const Stream& stream, const ConstTensorView& a, const ConstTensorView& b,
                          float* sums) const {
  const auto scope = state_of(context_).enter();
  const float one = 1;
  const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
  api().set_blas_stream(blas_, stream.handle());
  api().mixed_gemm(blas_, plain, transposed, narrow(b.shape[1]), narrow(a.shape[1]), narrow(a.shape[0]), &one,
                   b.data, real_bf16, narrow(b.strides[0]), a.data, real_bf16, narrow(a.strides[0]), &one,
                   sums, real_f32, narrow(b.shape[1]), compute_f32, any_algorithm);
}

}  // namespace kjit::quant
