#pragma once

#include "support/support.hpp"

namespace kjit::test {

/// That drafts of either kind change neither a decoder's tokens nor what it is left with. `load` gives a
/// model of a config, on the GPU or the CPU.
void check_drafts(const std::function<Model(std::string_view config)>& load, std::string_view usual_config,
                  int drafts);

/// That with `batch_invariant`, so many requests of all kinds get the same tokens and log-probabilities from
/// a Decoder and from a Scheduler that preempts them, with drafts of either kind and without.
void check_one_loop(const std::function<Model(std::string_view config)>& load, const std::string& config,
                    int count);

/// A model that often agrees with this config's.
std::string near_config(std::string_view config);

}  // namespace kjit::test
