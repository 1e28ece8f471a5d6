// JSON files that users keep. Each starts with its format's name and version.
#pragma once

#include "core/fail.hpp"
#include "core/json.hpp"
#include "core/text.hpp"

namespace kjit {

struct JsonFormat {
  std::string_view name;
  int version;

  std::string write(Json::Object members) const {
    members.insert(members.begin(), {{"format", name}, {"version", version}});
    return Json{std::move(members)}.dump(true) + "\n";
  }

  Json read(std::string_view text) const {
    Json json = Json::parse(text);
    if (json.at("format").string() != name)
      fail("its format is {}, not {}", quote(json.at("format").string()), name);
    if (const auto found = json.at("version").integer(); found < 1 || found > version) {
      fail("it has format version {}, and this kjit reads up to {}; update kjit", found, version);
    }
    return json;
  }
};

}  // namespace kjit
