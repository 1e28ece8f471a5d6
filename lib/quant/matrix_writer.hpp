// The tensors of one quantised matrix, in the layouts that kjit writes.
#pragma once

#include "model/formats/stored_matrix.hpp"

namespace kjit::quant {

struct TensorBytes {
  StoredTensor tensor;
  std::vector<std::uint32_t> words;  // padded to whole ones
};

std::vector<TensorBytes> tensors_of(const models::StoredMatrix& matrix, const ops::LooseWeights& weights);

}  // namespace kjit::quant
