#pragma once

#include <kjit/models/decoder.hpp>

#include "cli/commands.hpp"
#include "cli/language.hpp"

namespace kjit::cli {

/// Answers each line of the standard input. One that does not fit the context is refused, and the chat goes
/// on.
Status chat(Decoder& decoder, Language& language, std::vector<Message> messages, const GenerateOptions& how,
            bool allow_special_tokens);

}  // namespace kjit::cli
