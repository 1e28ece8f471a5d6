#pragma once

#include <optional>

namespace kjit {

/// For the ops that have just this to choose.
struct WarpTuning {
  std::optional<int> warps{};  ///< In a block: 1, 2, 4 or 8.
};

}  // namespace kjit
