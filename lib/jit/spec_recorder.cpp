#include "jit/spec_recorder.hpp"

#include <algorithm>

#include "core/file_lock.hpp"
#include "core/fork_delay.hpp"
#include "core/log.hpp"
#include "core/text.hpp"

namespace kjit::jit {

void SpecRecorder::add(const Json& spec) {
  const ForkDelay delay;
  const std::scoped_lock threads{mutex_};
  if (!seen_.insert(spec.dump()).second) return;
  try {
    make_directories(file_.parent_path());
    const FileLock processes{file_.native() + ".lock", std::chrono::seconds{10}};
    const std::string text = read_file_if_present(file_, Json::max_file_bytes).value_or("");
    Json::Array specs = trim(text).empty() ? Json::Array{} : Json::parse(text).array();
    if (std::ranges::find(specs, spec) != specs.end()) return;
    specs.push_back(spec);
    write_file_atomically(file_, Json{std::move(specs)}.dump(true) + "\n");
  } catch (const InvalidArgument& error) {
    log::warn("cannot record a spec in {}: {}", quote(file_.native()), error.what());
  }
}

}  // namespace kjit::jit
