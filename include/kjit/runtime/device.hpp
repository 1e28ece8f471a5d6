#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <kjit/core/arch.hpp>
#include <kjit/core/export.hpp>

namespace kjit {

struct KJIT_API Device {
  int ordinal = 0;
  std::string name{};
  int compute_capability = 0;  ///< 90 for 9.0
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  std::size_t l2_bytes = 0;
  std::size_t shared_bytes_per_block = 0;

  /// The target whose cubins this device runs. Throws Unavailable if kjit has none.
  Arch arch() const;
};

/// The visible GPUs; none if there is no driver.
KJIT_API std::vector<Device> devices();

}  // namespace kjit
