#pragma once

#include "../common/views.h"

namespace kjit::device {

struct EmbeddingParams {
  Indices tokens;
  InputRows table;
  OutputRows y;
};

}  // namespace kjit::device
