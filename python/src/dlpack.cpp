#include "dlpack.hpp"

#include <unordered_map>
#include <vector>

#include "core/dtype.hpp"
#include "core/fail.hpp"

namespace kjit::python {

using Tensor = kjit_tensor;

// The binary layouts of DLPack 1.3, which is newer than the distributions' dlpack.h.
struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct VersionedTensor {
  static constexpr std::uint64_t read_only = 1;

  Version version;
  void* manager;
  void* deleter;
  std::uint64_t flags;
  Tensor tensor;
};

struct ExchangeApi {
  Version version;
  const void* previous;
  void* allocate;
  void* to_managed;
  void* from_managed;
  int (*view)(void* object, Tensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);
};

namespace {

const ExchangeApi* find_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return api->version.major == 1 && api->view != nullptr ? api : nullptr;
}

/// Looked up once for each type, under the GIL. Types are kept alive, so that no address is used twice.
const ExchangeApi* api_of(nb::handle value) {
  static std::unordered_map<PyObject*, const ExchangeApi*> apis;
  const nb::handle type = value.type();
  if (const auto known = apis.find(type.ptr()); known != apis.end()) return known->second;
  const ExchangeApi* api = find_api(type);
  return apis[type.inc_ref().ptr()] = api;
}

Tensor from_capsule(nb::handle capsule, bool written) {
  const auto pointer = [&](const char* name) {
    return PyCapsule_IsValid(capsule.ptr(), name) != 0 ? PyCapsule_GetPointer(capsule.ptr(), name) : nullptr;
  };
  if (const auto* tensor = static_cast<const Tensor*>(pointer("dltensor"))) return *tensor;
  const auto* versioned = static_cast<const VersionedTensor*>(pointer("dltensor_versioned"));
  if (versioned == nullptr || versioned->version.major != 1)
    fail("expected a tensor, got a capsule that is not DLPack 1");
  if (written && (versioned->flags & VersionedTensor::read_only) != 0)
    fail("an output must not be read-only");
  return versioned->tensor;
}

}  // namespace

bool TensorReader::can_read(nb::handle value) {
  return PyCapsule_CheckExact(value.ptr()) || api_of(value) != nullptr;
}

Tensor TensorReader::read_any(nb::handle value, bool written) {
  Tensor tensor{};
  if (const ExchangeApi* api = api_of(value)) {
    if (api->view(value.ptr(), &tensor) != 0) fail("{}", nb::str(nb::python_error{}.value()).c_str());
    if (api_ == nullptr) api_ = api;
  } else {
    tensor = from_capsule(value, written);
  }
  if (const int device = device_of(tensor); !device_ && device != host_device) device_ = device;
  return tensor;
}

void* TensorReader::current_stream() const {
  void* stream = nullptr;
  if (api_ != nullptr && device_ && api_->current_stream(KJIT_CUDA, *device_, &stream) != 0)
    throw nb::python_error{};
  return stream;
}

nb::ndarray<> share(const ConstTensorView& view, nb::handle owner) {
  const std::vector<std::size_t> shape{view.shape.begin(), view.shape.end()};
  const bool on_host = view.device == host_device;
  return {const_cast<void*>(view.data),
          shape.size(),
          shape.data(),
          owner,
          view.strides.begin(),
          {static_cast<std::uint8_t>(info_of(view.dtype).code),
           static_cast<std::uint8_t>(8 * size_of(view.dtype)), 1},
          on_host ? nb::device::cpu::value : nb::device::cuda::value,
          on_host ? 0 : view.device};
}

}  // namespace kjit::python
