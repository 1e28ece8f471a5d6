#include "cli/commands.hpp"

int main(int count, char** words) {
  const auto parsed = kjit::cli::parse({words + 1, words + count});
  const auto* options = std::get_if<kjit::cli::Options>(&parsed);
  return options != nullptr ? kjit::cli::run(*options) : *std::get_if<kjit::cli::Status>(&parsed);
}
