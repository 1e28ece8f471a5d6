#include "jit/embedded.hpp"

#include "core/fail.hpp"

namespace kjit::jit {

const EmbeddedFile* find_embedded(std::string_view name) {
  for (const EmbeddedFile& file : embedded_files()) {
    if (file.name == name) return &file;
  }
  return nullptr;
}

Program embedded_program(std::string_view name, Config config) {
  const EmbeddedFile* file = find_embedded(name);
  if (file == nullptr) fail<Error>("{} is not embedded in this build", name);
  // kjit's kernels use no textures and no device runtime, and leaving those out saves a tenth of a compile.
  return {.name = std::string{name},
          .source = std::string{file->text},
          .config = std::move(config),
          .options = {"--minimal", "-DKJIT_FOLD_CONSTANTS", "-DKJIT_PART="}};
}

}  // namespace kjit::jit
