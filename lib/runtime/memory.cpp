#include <atomic>
#include <limits>

#include <kjit/runtime/pool.hpp>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "runtime/resource.hpp"

namespace kjit {
namespace detail {

struct PoolState : Resource<CUmemoryPool, &driver::Api::MemPoolDestroy> {
  using Resource::Resource;

  // Counted here, because the driver rounds its own limit up to many megabytes.
  std::size_t max_bytes = 0;
  std::atomic<std::size_t> used_bytes = 0;

  bool reserve(std::size_t bytes) {
    std::size_t used = used_bytes;
    do {
      if (max_bytes != 0 && bytes > max_bytes - used) return false;
    } while (!used_bytes.compare_exchange_weak(used, used + bytes));
    return true;
  }
};

namespace {

std::size_t bytes_of(const Dims& shape, std::size_t element_bytes) {
  std::int64_t bytes = 0;
  if (__builtin_mul_overflow(shape.elements(), element_bytes, &bytes)) {
    fail("shape {} overflows 64 bits", to_string(shape));
  }
  return static_cast<std::size_t>(bytes);
}

/// Shared ownership of `bytes` at `data`, which graphs can find by address.
template <class Free>
std::shared_ptr<void> own(const SharedContext& context, void* data, std::size_t bytes, Free free) {
  std::shared_ptr<void> owner{data, [context, free](void* pointer) {
                                if (pointer == nullptr) return;
                                context->allocations().remove(pointer);
                                free(*context->enter(), pointer);
                              }};
  if (data != nullptr) context->allocations().add(owner, bytes);
  return owner;
}

[[noreturn]] void fail_allocation(const Dims& shape, std::size_t bytes, std::string_view reason) {
  throw OutOfMemory{CUDA_ERROR_OUT_OF_MEMORY,
                    fmt::format("out of memory: cannot allocate {} for shape {}: {}", format_bytes(bytes),
                                to_string(shape), reason)};
}

}  // namespace

std::size_t ContextState::free_bytes() const {
  std::size_t unused = 0;
  std::size_t total = 0;
  enter()->MemGetInfo(&unused, &total);
  return unused;
}

std::shared_ptr<PoolState> make_pool(const SharedContext& context, std::size_t max_bytes) {
  auto pool = std::make_shared<PoolState>(context);
  pool->max_bytes = max_bytes;

  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, context->device().ordinal};
  const auto cuda = context->enter();
  const CUresult result = cuda->MemPoolCreate.unchecked(&pool->handle, &properties);
  if (result == CUDA_ERROR_NOT_SUPPORTED) {
    fail<Unavailable>(
        "{} has no memory pools, which kjit needs. A vGPU lacks them unless its unified memory is enabled",
        context->device().name);
  }
  if (result != CUDA_SUCCESS) driver::fail_call(result, cuda->MemPoolCreate.name);
  // By default a pool gives its memory back at every synchronise.
  cuuint64_t keep_everything = std::numeric_limits<cuuint64_t>::max();
  cuda->MemPoolSetAttribute(pool->handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_everything);
  return pool;
}

Memory::Memory(std::shared_ptr<void> owner, const Dims& shape, int device)
    : owner_{std::move(owner)},
      shape_{shape},
      size_{static_cast<std::size_t>(shape.elements())},
      device_{device} {}

Memory Memory::pinned(const Context& context, const Dims& shape, std::size_t element_bytes) {
  const std::size_t bytes = bytes_of(shape, element_bytes);
  void* data = nullptr;
  if (bytes > 0) state_of(context).enter()->MemHostAlloc(&data, bytes, CU_MEMHOSTALLOC_PORTABLE);
  const auto free = [](const driver::Api& cuda, void* pointer) { cuda.MemFreeHost.unchecked(pointer); };
  return {own(Access::state(context), data, bytes, free), shape, host_device};
}

void Memory::require_size(std::size_t host_elements) const {
  if (host_elements != size())
    fail("copy: the buffer has {} elements, the host side {}", size(), host_elements);
}

}  // namespace detail

Pool::Pool(const Context& context, std::size_t max_bytes)
    : state_{detail::make_pool(detail::Access::state(context), max_bytes)} {}

detail::Memory Pool::allocate_memory(const Stream& stream, const Dims& shape,
                                     std::size_t element_bytes) const {
  const detail::SharedContext& context = state_->context;
  const std::size_t bytes = detail::bytes_of(shape, element_bytes);
  context->require_same(*state_of(stream).context, "pool");
  if (state_of(stream).capturing())
    fail("allocate: the stream is being captured; allocate before the capture");
  if (!state_->reserve(bytes)) {
    detail::fail_allocation(shape, bytes,
                            fmt::format("the pool's limit is {}, of which {} is in use",
                                        format_bytes(state_->max_bytes), format_bytes(used_bytes())));
  }

  const auto cuda = context->enter();
  CUdeviceptr data = 0;
  // Asked for more than the device has, the driver would first gather all that is free.
  CUresult result = bytes > context->device().memory_bytes ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
  if (bytes > 0 && result == CUDA_SUCCESS) {
    result = cuda->MemAllocFromPoolAsync.unchecked(&data, bytes, state_->handle, stream.handle());
  }
  if (result != CUDA_SUCCESS) {
    state_->used_bytes -= bytes;
    if (result != CUDA_ERROR_OUT_OF_MEMORY) driver::fail_call(result, cuda->MemAllocFromPoolAsync.name);
    trim();  // or the pool would sit on whatever it gathered for the attempt
    detail::fail_allocation(
        shape, bytes,
        fmt::format("device {} has {} free of {}, and this pool uses {}", context->device().ordinal,
                    format_bytes(context->free_bytes()), format_bytes(context->device().memory_bytes),
                    format_bytes(used_bytes())));
  }

  const auto free = [pool = state_, stream, bytes](const driver::Api& api, void* pointer) {
    api.MemFreeAsync.unchecked(driver::to_device_pointer(pointer), stream.handle());
    pool->used_bytes -= bytes;
  };
  return detail::Access::make<detail::Memory>(
      detail::own(context, driver::from_device_pointer(data), bytes, free), shape, context->device().ordinal);
}

std::size_t Pool::used_bytes() const noexcept { return state_->used_bytes; }

std::size_t Pool::reserved_bytes() const {
  cuuint64_t bytes = 0;
  state_->context->enter()->MemPoolGetAttribute(state_->handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
  return bytes;
}

void Pool::trim() const { state_->context->enter()->MemPoolTrimTo(state_->handle, 0); }

}  // namespace kjit
