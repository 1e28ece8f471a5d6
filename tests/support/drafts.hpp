#pragma once

#include "support/support.hpp"

namespace kjit::test {

/// That drafts of either kind change neither a decoder's tokens nor what it is left with. `load` gives a
/// model of a config, on the GPU or the CPU.
void check_drafts(const std::function<Model(std::string_view config)>& load, std::string_view usual_config,
                  int drafts);

}  // namespace kjit::test
