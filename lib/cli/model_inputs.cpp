#include "cli/model_inputs.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"
#include "models/checkpoint.hpp"
#include "models/engine_names.hpp"

namespace kjit::cli {

Language& language_for(const Options& options, std::string_view what) {
  if (options.language == nullptr)
    fail<Unavailable>("{} needs the kjit command of the Python package: pip install '.[text]'", what);
  return *options.language;
}

fs::path chosen_model(const Options& options) {
  std::error_code ignored;
  if (fs::is_directory(options.model, ignored)) return options.model;
  if (options.language == nullptr)
    fail("{} is no folder; hub names need the Python package's command", quote(options.model));
  return options.language->download(options.model);
}

Decoder load_decoder(const Options& options, const fs::path& folder, std::int64_t max_context,
                     std::optional<DecoderEngine> usual) {
  const int most =
      models::Checkpoint{folder}.config().max_positions;  // so that bad files are named even with no GPU
  if (max_context > most)
    fail("the context would be full: {} tokens are needed, and the model's max_position_embeddings is {}",
         max_context, most);
  DecoderOptions how{.max_context = static_cast<int>(max_context)};
  if (options.cpu) return Decoder::load_reference(folder, how);
  how.engine = options.engine ? models::parse_engine(*options.engine) : usual;
  return Decoder::load(Compiler{Context{options.device}}, folder, how);
}

int parse_int(std::string_view flag, std::string_view text) {
  const std::int64_t value = blaming(flag, [&] { return parse_count(text); });
  if (!std::in_range<int>(value)) fail("{}: {} is out of range", flag, value);
  return static_cast<int>(value);
}

}  // namespace kjit::cli
