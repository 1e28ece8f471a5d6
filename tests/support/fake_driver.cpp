#include "support/fake_driver.hpp"

#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace kjit::test {
namespace {

FakeDriver* fake = nullptr;
std::array<char, 2> contexts;

template <class... Parameters>
CUresult succeed(Parameters... /*unused*/) {
  return CUDA_SUCCESS;
}

template <class Target, class Value>
CUresult give(Target* target, Value value) {
  *target = static_cast<Target>(value);
  return CUDA_SUCCESS;
}

CUresult count(std::atomic<int>& counter, int change) {
  counter += change;
  return CUDA_SUCCESS;
}

CUcontext current() { return fake->context_stack.empty() ? nullptr : fake->context_stack.back(); }

CUresult count_object(int change) {
  if (current() == nullptr || fake->retained_contexts == 0) ++fake->calls_without_context;
  return count(fake->live_objects, change);
}

template <class Handle, class... Rest>
CUresult create(Handle* handle, Rest... /*unused*/) {
  *handle = static_cast<Handle>(std::malloc(1));
  return count_object(1);
}

template <class Handle>
CUresult destroy(Handle handle) {
  std::free(handle);
  return count_object(-1);
}

CUresult device_attribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return give(value, 9);
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return give(value, 132);
  return give(value, attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 232448 : 0);
}

CUresult allocate(CUdeviceptr* address, std::size_t bytes, CUmemoryPool /*pool*/, CUstream /*stream*/) {
  if (bytes > FakeDriver::memory_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = driver::to_device_pointer(std::malloc(bytes));
  return count_object(1);
}

CUresult copy(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream /*stream*/) {
  std::memcpy(driver::from_device_pointer(to), driver::from_device_pointer(from), bytes);
  return CUDA_SUCCESS;
}

CUresult launch(const CUlaunchConfig* config, CUfunction /*function*/, void** /*arguments*/,
                void** /*extra*/) {
  auto& record = fake->launches.emplace_back(FakeDriver::Launch{*config, {}, current()});
  for (unsigned i = 0; i < config->numAttrs; ++i) record.attributes.push_back(config->attrs[i].id);
  return CUDA_SUCCESS;
}

void fake_contexts(driver::Api& api) {
  api.DeviceGetCount.unchecked = [](int* devices) { return give(devices, contexts.size()); };
  api.DriverGetVersion.unchecked = [](int* version) { return give(version, fake->version); };
  api.DeviceGet.unchecked = give;
  api.DeviceTotalMem.unchecked = [](std::size_t* bytes, CUdevice /*device*/) {
    return give(bytes, 1ULL << 36U);
  };
  api.DeviceGetAttribute.unchecked = device_attribute;
  api.DevicePrimaryCtxRetain.unchecked = [](CUcontext* context, CUdevice device) {
    *context = reinterpret_cast<CUcontext>(&contexts.at(device));
    return count(fake->retained_contexts, 1);
  };
  api.DevicePrimaryCtxRelease.unchecked = [](CUdevice /*device*/) {
    return count(fake->retained_contexts, -1);
  };
  api.CtxGetCurrent.unchecked = [](CUcontext* context) { return give(context, current()); };
  api.CtxPushCurrent.unchecked = [](CUcontext context) {
    fake->context_stack.push_back(context);
    return CUDA_SUCCESS;
  };
  api.CtxPopCurrent.unchecked = [](CUcontext* /*context*/) {
    fake->context_stack.pop_back();
    return CUDA_SUCCESS;
  };
}

void fake_objects(driver::Api& api) {
  api.StreamCreate.unchecked = create;
  api.StreamDestroy.unchecked = destroy;
  api.EventCreate.unchecked = create;
  api.EventDestroy.unchecked = destroy;
  api.EventQuery.unchecked = [](CUevent /*event*/) {
    return fake->work_ends ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  };
  api.MemPoolCreate.unchecked = [](CUmemoryPool* pool, const CUmemPoolProps* /*properties*/) {
    if (fake->another_thread_captures && fake->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
      return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return fake->has_pools ? create(pool) : CUDA_ERROR_NOT_SUPPORTED;
  };
  api.ThreadExchangeStreamCaptureMode.unchecked = [](CUstreamCaptureMode* mode) {
    return give(mode, std::exchange(fake->capture_mode, *mode));
  };
  api.OccupancyMaxPotentialClusterSize.unchecked = [](int* blocks, CUfunction /*function*/,
                                                      const CUlaunchConfig* /*config*/) {
    return give(blocks, fake->largest_cluster);
  };
  api.MemPoolDestroy.unchecked = destroy;
  api.ModuleLoadData.unchecked = create;
  api.ModuleUnload.unchecked = destroy;
  api.MemAllocFromPoolAsync.unchecked = allocate;
  api.MemFreeAsync.unchecked = [](CUdeviceptr address, CUstream /*stream*/) {
    return destroy(driver::from_device_pointer(address));
  };
  api.MemcpyAsync.unchecked = copy;
  api.FuncGetAttribute.unchecked = [](int* value, CUfunction_attribute attribute, CUfunction /*function*/) {
    return give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
  };
  api.LaunchKernelEx.unchecked = launch;
}

}  // namespace

FakeDriver::FakeDriver() {
#define KJIT_SUCCEED(name, version) api_.name.unchecked = succeed;
  KJIT_DRIVER_FUNCTIONS(KJIT_SUCCEED)
#undef KJIT_SUCCEED
  fake_contexts(api_);
  fake_objects(api_);
  context_stack.clear();
  fake = this;
  driver::substitute(&api_);
}

FakeDriver::~FakeDriver() {
  driver::substitute(nullptr);
  fake = nullptr;
}

}  // namespace kjit::test
