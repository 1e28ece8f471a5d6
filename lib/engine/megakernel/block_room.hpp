#pragma once

#include "model/config.hpp"
#include "ops/definition.hpp"

namespace kjit::models {

/// What a block of the megakernel has to work with, for a model on a target.
class BlockRoom {
 public:
  BlockRoom(const ModelConfig& config, Arch its_arch, int blocks)
      : arch{its_arch},
        has_small_layers_{config.projection_bytes() / std::ssize(config.layers) / blocks < 512 << 10},
        has_experts_{!config.ops_of<Moe>().empty()} {}

  /// Only there do the loaders have TMA, and lend the workers their registers.
  bool is_hopper() const { return arch == Arch::sm_90a; }

  /// Of a worker's, for weights, inputs and sums. Experts need more of the others, for picks and branches.
  int tile_registers() const { return is_hopper() ? 168 : has_experts_ ? 64 : 88; }

  int shared_bytes() const { return ops::shared_bytes_for_each(1, arch); }

  /// Whether the phases' scratch could crowd out the ring.
  bool is_tight() const { return shared_bytes() < 128 << 10; }

  int least_ring_bytes() const { return (is_hopper() ? 112 : 33) << 10; }

  // More keep memory busier but delay the exchanges, and those are what small layers wait for.
  int most_stage_bytes() const { return (is_tight() || has_small_layers_ ? 13 : 26) << 10; }
  int most_bytes_in_flight() const {
    return (!has_small_layers_ ? 80 : has_experts_ || !is_hopper() ? 64 : 36) << 10;
  }

  Arch arch;

 private:
  bool has_small_layers_;
  bool has_experts_;
};

}  // namespace kjit::models
