#pragma once

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/json.hpp"
#include "core/text.hpp"

namespace kjit {

/// Gives `use(the file's JSON)`, and names the file in any complaint.
template <class Use>
auto with_json_file(const fs::path& path, const Use& use) {
  const std::string text = read_file(path, Json::max_file_bytes);
  return blaming(quote(path.native()), [&] { return use(Json::parse(Json::with_infinities_spelt(text))); });
}

}  // namespace kjit
