#include <algorithm>
#include <array>
#include <limits>

#include "core/dtype.hpp"
#include "core/fail.hpp"
#include "runtime/kernel_chain.hpp"
#include "runtime/kernel_state.hpp"
#include "runtime/resource.hpp"

namespace kjit {
namespace detail {
namespace {

std::string to_string(const Dim3& dim) { return fmt::format("{} x {} x {}", dim.x, dim.y, dim.z); }

bool within(const Dim3& dim, const Dim3& least, const Dim3& most) {
  return dim.x >= least.x && dim.y >= least.y && dim.z >= least.z && dim.x <= most.x && dim.y <= most.y &&
         dim.z <= most.z;
}

void check_argument(const KernelState& kernel, std::size_t index, const KernelArgument& argument) {
  const jit::Parameter& parameter = kernel.parameters[index];
  if (argument.size != parameter.size) {
    fail("{}: parameter {} takes {} bytes, got {}", kernel.name, index + 1, parameter.size, argument.size);
  }
  if (argument.element && !kernel.declared.empty()) {
    const std::optional<DType> wanted = kernel.declared[index].dtype;
    if (argument.kind == KernelArgument::Kind::integer) {
      kernel.require_points_to(index, argument.element, kjit::to_string(*argument.element));
    } else if (wanted && is_floating(*wanted) && wanted != argument.element) {
      fail("{}: parameter {} is {}, got {}", kernel.name, index + 1, kjit::to_string(*wanted),
           kjit::to_string(*argument.element));
    }
  }
  if (parameter.kind == jit::Parameter::Kind::floating && argument.kind == KernelArgument::Kind::integer) {
    fail("{}: parameter {} is floating-point, got an integer or a pointer", kernel.name, index + 1);
  }
  if (parameter.kind == jit::Parameter::Kind::integer && argument.kind == KernelArgument::Kind::floating) {
    fail("{}: parameter {} is an integer or a pointer, got a floating-point value", kernel.name, index + 1);
  }
}

void check_config(const KernelState& kernel, const LaunchConfig& config) {
  constexpr Dim3 max_grid{std::numeric_limits<int>::max(), 65535, 65535};
  if (!within(config.grid, {0, 0, 0}, max_grid)) {
    fail("{}: the grid may be at most {}, got {}", kernel.name, to_string(max_grid), to_string(config.grid));
  }
  if (!within(config.block, {}, {1024, 1024, 64}) || config.block.count() > kernel.max_threads) {
    fail("{}: a block has 1 to {} threads, got {}", kernel.name, kernel.max_threads, to_string(config.block));
  }
  if (config.shared_bytes > kernel.max_dynamic_shared_bytes) {
    fail("{}: dynamic shared memory may be at most {} bytes, got {}", kernel.name,
         kernel.max_dynamic_shared_bytes, config.shared_bytes);
  }
  if (config.cluster == Dim3{}) return;
  if (!kernel.hopper_or_newer) fail("{}: clusters need sm_90a or newer", kernel.name);
  const Dim3& cluster = config.cluster;
  if (!within(cluster, {}, {16, 16, 16}) || cluster.count() > 16 || config.grid.x % cluster.x != 0 ||
      config.grid.y % cluster.y != 0 || config.grid.z % cluster.z != 0) {
    fail("{}: a cluster has 1 to 16 blocks and divides the grid of {}, got {}", kernel.name,
         to_string(config.grid), to_string(cluster));
  }
}

unsigned narrow(std::int64_t extent) { return static_cast<unsigned>(extent); }

}  // namespace

void KernelState::require_count(std::size_t arguments) const {
  if (arguments != parameters.size())
    fail("{}: the kernel takes {} arguments, got {}", name, parameters.size(), arguments);
  if (arguments > max_arguments) fail("{}: a launch takes at most {} arguments", name, max_arguments);
}

void KernelState::require_points_to(std::size_t index, std::optional<DType> dtype,
                                    std::string_view dtype_name) const {
  if (declared.empty()) return;
  const auto& [pointer, to_const, wanted] = declared[index];
  if (pointer == false && wanted != DType::u64)
    fail("{}: parameter {} is a number, got a tensor or a pointer", name, index + 1);
  // Bytes may hold anything, and unsigned words the bits of anything.
  if (!wanted || dtype == wanted || dtype == DType::u8) return;
  const bool as_bits = info_of(*wanted).code == DTypeCode::unsigned_integer || wanted == DType::i8;
  const bool same_integers =
      dtype && !is_floating(*dtype) && !is_floating(*wanted) && size_of(*dtype) == size_of(*wanted);
  if (!as_bits && !same_integers)
    fail("{}: parameter {} points to {}, got {}", name, index + 1, kjit::to_string(*wanted), dtype_name);
}

void KernelState::require_tensor(std::size_t index, const ConstTensorView& view,
                                 const LaunchConfig& config) const {
  if (view.device != context->device().ordinal)
    fail("{}: parameter {}: expected a tensor on GPU {}", name, index + 1, context->device().ordinal);
  if (!config.strided && !view.is_dense()) {
    fail(
        "{}: parameter {}: the tensor of shape {} has strides {}, and the kernel gets its address alone. "
        "Make it contiguous, "
        "or launch with `strided` if the kernel knows them",
        name, index + 1, kjit::to_string(view.shape), kjit::to_string(view.strides));
  }
}

void KernelState::launch(const Stream& stream, const LaunchConfig& config,
                         std::span<const KernelArgument> arguments) const {
  context->require_same(*state_of(stream).context, "kernel");
  require_count(arguments.size());
  std::array<void*, max_arguments> pointers;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].view != nullptr) require_tensor(i, *arguments[i].view, config);
    if (arguments[i].output != nullptr) require_tensor(i, *arguments[i].output, config);
    check_argument(*this, i, arguments[i]);
    pointers[i] = const_cast<void*>(arguments[i].data);
  }
  check_config(*this, config);
  if (config.grid.count() == 0) return;

  std::array<CUlaunchAttribute, 3> attributes;
  unsigned count = 0;
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].value;
  };
  if (config.cluster != Dim3{}) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {
        narrow(config.cluster.x), narrow(config.cluster.y), narrow(config.cluster.z)};
  }
  if (config.cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (config.dependent && hopper_or_newer) {
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
  }

  const CUlaunchConfig launch{narrow(config.grid.x),
                              narrow(config.grid.y),
                              narrow(config.grid.z),
                              narrow(config.block.x),
                              narrow(config.block.y),
                              narrow(config.block.z),
                              static_cast<unsigned>(config.shared_bytes),
                              state_of(stream).handle,
                              attributes.data(),
                              count};
  if (KernelChain* chain = state_of(stream).chain) return chain->add(function, launch, pointers.data());
  const CUresult result =
      context->enter_to_launch()->LaunchKernelEx.unchecked(&launch, function, pointers.data(), nullptr);
  if (result != CUDA_SUCCESS) driver::fail_call(result, fmt::format("launching {}", name).c_str());
}

int KernelState::largest_cluster(int threads, std::size_t shared_bytes) const {
  constexpr unsigned most = 16;
  const CUlaunchConfig launch{most, 1, 1, narrow(threads), 1, 1, static_cast<unsigned>(shared_bytes)};
  int blocks = 1;
  if (hopper_or_newer) context->enter()->OccupancyMaxPotentialClusterSize(&blocks, function, &launch);
  return std::max(blocks, 1);
}

}  // namespace detail

void Kernel::launch_list(const Stream& stream, const LaunchConfig& config,
                         std::span<const detail::KernelArgument> arguments) const {
  state_->launch(stream, config, arguments);
}

}  // namespace kjit
