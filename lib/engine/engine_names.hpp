#pragma once

#include <kjit/models/decoder.hpp>

namespace kjit::models {

/// The opposite of `to_string`, in any letter case.
DecoderEngine parse_engine(std::string_view name);
DType parse_cache_dtype(std::string_view name);

}  // namespace kjit::models
