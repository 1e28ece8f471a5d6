#pragma once

#include <nvtx3/nvToolsExt.h>

#include <string>

namespace kjit::jit {

/// A named span on Nsight's timeline. It costs nothing unless a profiler is attached.
class ProfilerRange {
 public:
  explicit ProfilerRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { nvtxRangePop(); }
};

}  // namespace kjit::jit
