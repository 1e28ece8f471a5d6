#include <kjit/runtime/device.hpp>

#include <array>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "runtime/context_state.hpp"

namespace kjit {
namespace {

int device_count() {
  int count = 0;
  driver::api().DeviceGetCount(&count);
  return count;
}

}  // namespace

Arch Device::arch() const {
  // A cubin runs on later minor versions of its major one, but Tegra chips take only their own.
  const bool tegra = compute_capability == 87 || compute_capability == 88 || compute_capability == 101;
  for (auto arch = all_archs.rbegin(); !tegra && arch != all_archs.rend(); ++arch) {
    const int capability = kjit::compute_capability(*arch);
    if (capability / 10 == compute_capability / 10 && capability <= compute_capability) return *arch;
  }
  fail<Unavailable>("{} has compute capability {}.{}; kjit supports 8.0, 8.6, 8.9, 9.0, 10.0, 10.3 and 12.x",
                    name, compute_capability / 10, compute_capability % 10);
}

Device detail::describe_device(int ordinal) {
  const int count = device_count();
  if (count == 0) fail<Unavailable>("no usable GPU: the driver lists none");
  if (ordinal < 0 || ordinal >= count) fail("there is no device {}; the last one is {}", ordinal, count - 1);

  const driver::Api& api = driver::api();
  CUdevice handle = 0;
  api.DeviceGet(&handle, ordinal);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    api.DeviceGetAttribute(&value, which, handle);
    return value;
  };
  std::array<char, 256> name{};
  api.DeviceGetName(name.data(), name.size() - 1, handle);
  std::size_t memory_bytes = 0;
  api.DeviceTotalMem(&memory_bytes, handle);

  return {.ordinal = ordinal,
          .name = name.data(),
          .compute_capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .memory_bytes = memory_bytes,
          .l2_bytes = static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)),
          .shared_bytes_per_block =
              static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))};
}

std::vector<Device> devices() {
  std::vector<Device> found;
  try {
    for (int ordinal = 0; ordinal < device_count(); ++ordinal)
      found.push_back(detail::describe_device(ordinal));
  } catch (const Unavailable& error) {
    log::debug("{}", error.what());
  }
  return found;
}

}  // namespace kjit
