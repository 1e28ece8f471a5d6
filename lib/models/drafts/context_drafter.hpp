#pragma once

#include <optional>
#include <unordered_map>

#include "models/drafts/drafter.hpp"

namespace kjit::models {

/// Proposes what followed the context's last three tokens when they last came.
class ContextDrafter final : public Drafter {
 public:
  bool is_hopeful(std::span<const int> context) override;
  std::vector<int> propose(std::span<const int> context, int next, int most, const ops::Draw& how) override;
  double cost() const override { return 0; }
  void reset() override { *this = {}; }

 private:
  /// The index of the token that came after these.
  std::optional<std::size_t> find(std::span<const int> context, int first, int second, int third);

  std::unordered_map<std::uint64_t, std::size_t> followers_;
  std::size_t indexed_ = 3;
};

}  // namespace kjit::models
