#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstdint>

// Each function is pinned to the version of its signature, since a newer driver may offer another under the
// same name.
#define KJIT_DRIVER_FUNCTIONS(X)             \
  X(Init, 2000)                              \
  X(DriverGetVersion, 2020)                  \
  X(GetErrorName, 6000)                      \
  X(GetErrorString, 6000)                    \
  X(DeviceGet, 2000)                         \
  X(DeviceGetCount, 2000)                    \
  X(DeviceGetName, 2000)                     \
  X(DeviceGetAttribute, 2000)                \
  X(DeviceTotalMem, 3020)                    \
  X(DeviceGetUuid, 11040)                    \
  X(DevicePrimaryCtxRetain, 7000)            \
  X(DevicePrimaryCtxRelease, 11000)          \
  X(CtxGetCurrent, 4000)                     \
  X(CtxPushCurrent, 4000)                    \
  X(CtxPopCurrent, 4000)                     \
  X(CtxSynchronize, 2000)                    \
  X(StreamCreate, 2000)                      \
  X(StreamDestroy, 4000)                     \
  X(StreamSynchronize, 2000)                 \
  X(StreamQuery, 2000)                       \
  X(StreamWaitEvent, 3020)                   \
  X(StreamIsCapturing, 10000)                \
  X(StreamBeginCapture, 10010)               \
  X(ThreadExchangeStreamCaptureMode, 10010)  \
  X(StreamEndCapture, 10000)                 \
  X(EventCreate, 2000)                       \
  X(EventDestroy, 4000)                      \
  X(EventRecord, 2000)                       \
  X(EventQuery, 2000)                        \
  X(EventSynchronize, 2000)                  \
  X(EventElapsedTime, 2000)                  \
  X(MemGetInfo, 3020)                        \
  X(MemPoolCreate, 11020)                    \
  X(MemPoolDestroy, 11020)                   \
  X(MemPoolSetAttribute, 11020)              \
  X(MemPoolGetAttribute, 11020)              \
  X(MemPoolTrimTo, 11020)                    \
  X(MemAllocFromPoolAsync, 11020)            \
  X(MemFreeAsync, 11020)                     \
  X(MemHostAlloc, 2020)                      \
  X(MemFreeHost, 2000)                       \
  X(Memcpy2DAsync, 3020)                     \
  X(MemcpyAsync, 4000)                       \
  X(MemsetD8Async, 3020)                     \
  X(GraphCreate, 10000)                      \
  X(GraphAddKernelNode, 12000)               \
  X(GraphKernelNodeSetAttribute, 11000)      \
  X(GraphAddDependencies, 12030)             \
  X(GraphInstantiateWithFlags, 11040)        \
  X(GraphLaunch, 10000)                      \
  X(GraphDestroy, 10000)                     \
  X(GraphExecDestroy, 10000)                 \
  X(GraphGetNodes, 10000)                    \
  X(GraphNodeGetType, 10000)                 \
  X(GraphKernelNodeGetParams, 12000)         \
  X(GraphMemcpyNodeGetParams, 10000)         \
  X(GraphMemsetNodeGetParams, 10000)         \
  X(ModuleLoadData, 2000)                    \
  X(ModuleUnload, 2000)                      \
  X(ModuleGetFunction, 2000)                 \
  X(FuncLoad, 12040)                         \
  X(FuncGetAttribute, 2020)                  \
  X(FuncSetAttribute, 9000)                  \
  X(FuncGetParamInfo, 12040)                 \
  X(OccupancyMaxPotentialClusterSize, 11070) \
  X(TensorMapEncodeTiled, 12000)             \
  X(LaunchKernelEx, 11060)

namespace kjit::driver {

/// Throws a DriverError, or an OutOfMemory, that names `call` and the result.
[[noreturn]] void fail_call(CUresult result, const char* call);

template <class Pointer>
struct Function;

/// One entry point. Calling it throws on failure; `unchecked` is for destructors and expected failures.
template <class... Parameters>
struct Function<CUresult (*)(Parameters...)> {
  const char* name;
  CUresult (*unchecked)(Parameters...) = nullptr;

  void operator()(Parameters... arguments) const {
    if (const CUresult result = unchecked(arguments...); result != CUDA_SUCCESS) fail_call(result, name);
  }
};

struct Api {
#define KJIT_DECLARE(name, version) Function<PFN_cu##name##_v##version> name{"cu" #name};
  KJIT_DRIVER_FUNCTIONS(KJIT_DECLARE)
#undef KJIT_DECLARE
};

/// Loads libcuda and initialises it on first use. Throws Unavailable without a driver or a GPU.
const Api& api();

/// Of the newest CUDA that the driver runs.
int major_version();

/// Puts `table` in the driver's place, for tests. A null pointer puts the driver back.
void substitute(const Api* table) noexcept;

inline CUdeviceptr to_device_pointer(const void* pointer) noexcept {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline void* from_device_pointer(CUdeviceptr pointer) noexcept {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers
  return reinterpret_cast<void*>(pointer);
}

}  // namespace kjit::driver
