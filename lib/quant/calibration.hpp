// GPTQ through a whole model. The tokens go through it twice, block by block: as it was, and as it has
// become. Each layer is rounded on the second's inputs, and drawn towards the first's outputs.
#pragma once

#include <kjit/quant/quantize.hpp>

#include "quant/model_writer.hpp"
#include "quant/samples.hpp"

namespace kjit::quant {

QuantizeSummary calibrate(const Compiler& compiler, const models::Checkpoint& checkpoint,
                          const Samples& samples, ModelWriter& writer, const QuantizeOptions& options);

}  // namespace kjit::quant
