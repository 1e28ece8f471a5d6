#pragma once

#include <memory>
#include <string>

#include <kjit/core/tensor.hpp>
#include <kjit/runtime/compiler.hpp>

namespace kjit {

namespace detail {
template <class Spec>
struct OpState;
}

/// A spec's kernels, compiled and loaded. Copies share them, and any number of threads may execute at once.
///
/// Tensors are strided views whose last axis is dense. An output may be the very same view as the input that
/// it is computed from, but must not otherwise overlap another tensor.
template <class Spec>
class KJIT_API Op {
 public:
  using Args = typename Spec::Args;

  /// A spec with no tuning takes a bundle's, or the tuner's, or the default. With a Compiler that has no
  /// Context, the op can be inspected but not executed.
  static Op compile(const Compiler& compiler, const Spec& spec);

  /// Checks the tensors and queues the work. It never compiles or waits, and allocates only a workspace that
  /// was left out, so it can be captured.
  void execute(const Stream& stream, const Args& args) const;

  /// How large a `workspace` these arguments need; 0 if the op takes none. It depends on their shapes and
  /// alignment alone, and never shrinks as they grow.
  std::size_t workspace_bytes(const Args& args) const;

  /// The spec with every default filled in, its tuning included.
  const Spec& spec() const noexcept;

  const Binary& binary() const noexcept;

 private:
  friend struct detail::Access;
  explicit Op(std::shared_ptr<const detail::OpState<Spec>> state) : state_{std::move(state)} {}

  std::shared_ptr<const detail::OpState<Spec>> state_;
};

/// A spec as spec files, `tune` and `write_bundle` take it.
template <class Spec, class = typename Spec::Args>
KJIT_API std::string to_json(const Spec& spec);

}  // namespace kjit
