#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include <kjit/jit/program.hpp>

#include "ops/queue.hpp"

namespace kjit::ops {

/// All that kjit knows of an op. docs/adding-an-op.md lists the members of a specialisation.
template <class Spec>
struct Definition;

/// Defines `arguments(args, visit)`, which calls `visit(name, member)` for each of up to 32 members of an
/// Args.
#define KJIT_ARGUMENTS(...)                                                               \
  static void arguments(auto& args, auto& visit) { KJIT_RESCAN(KJIT_VISIT(__VA_ARGS__)) } \
  static_assert(true)
#define KJIT_VISIT(name, ...) \
  visit(#name, args.name);    \
  __VA_OPT__(KJIT_VISIT_LATER KJIT_NO_ARGUMENTS(__VA_ARGS__))
#define KJIT_VISIT_LATER() KJIT_VISIT
#define KJIT_NO_ARGUMENTS ()
#define KJIT_RESCAN(...) KJIT_SCAN_13(KJIT_SCAN_13(KJIT_SCAN_13(__VA_ARGS__)))
#define KJIT_SCAN_13(...) KJIT_SCAN_4(KJIT_SCAN_4(KJIT_SCAN_4(__VA_ARGS__)))
#define KJIT_SCAN_4(...) KJIT_SCAN(KJIT_SCAN(KJIT_SCAN(__VA_ARGS__)))
#define KJIT_SCAN(...) __VA_ARGS__

/// What `bind` makes of a call's arguments, for an op of one kernel. Other ops have a type of their own with
/// `enqueue`, and with `workspace_bytes` if they take one.
template <class Params>
struct Launch {
  void enqueue(Queue& queue) const { queue.launch(0, config, params); }

  LaunchConfig config;
  Params params;
};

/// An op's kernels: those that it lists, for all plans or for this one, or the one of its own name.
template <class Spec>
auto kernel_names([[maybe_unused]] const typename Definition<Spec>::Plan& plan) {
  if constexpr (requires { Definition<Spec>::kernels_of(plan); }) {
    return Definition<Spec>::kernels_of(plan);
  } else if constexpr (requires { Definition<Spec>::kernels; }) {
    return Definition<Spec>::kernels;
  } else {
    return std::array{Definition<Spec>::name};
  }
}

inline constexpr int warp_size = 32;
inline constexpr int chunk_bytes = 16;

/// The most shared memory that each of `blocks` may have, for all to fit on one multiprocessor.
constexpr int shared_bytes_for_each(int blocks, Arch arch) {
  constexpr int reserved = 1024;
  const int kib = arch == Arch::sm_80 ? 164 : arch >= Arch::sm_90a && arch < Arch::sm_120 ? 228 : 100;
  return kib * 1024 / blocks - reserved;
}

}  // namespace kjit::ops
