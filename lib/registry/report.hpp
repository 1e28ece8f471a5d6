// Evidence, written down. docs/formats.md describes the JSON.
#pragma once

#include "registry/evidence.hpp"

namespace kjit::registry {

Json report_json(const Evidence& evidence);
std::string report_markdown(const Evidence& evidence);

}  // namespace kjit::registry
