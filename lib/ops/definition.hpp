#pragma once

#include <cstdint>
#include <string_view>

#include <kjit/jit/program.hpp>
#include <kjit/runtime/kernel.hpp>

namespace kjit::ops {

/// All that kjit knows of an op. docs/adding-an-op.md lists the members of a specialisation.
template <class Spec>
struct Definition;

/// What `bind` makes of a call's arguments.
template <class Params>
struct Launch {
  LaunchConfig config;
  Params params;
};

/// The same for an op whose blocks may leave parts in `params.workspace`, for its `merge_kernel`.
template <class Params>
struct SplitLaunch {
  LaunchConfig config;
  LaunchConfig merge_config;  // an empty grid if there is nothing to merge
  Params params;
  std::size_t workspace_bytes;
};

template <class Spec>
concept Splits = requires {
  Definition<Spec>::merge_kernel;
};

inline constexpr int warp_size = 32;
inline constexpr int chunk_bytes = 16;

}  // namespace kjit::ops
