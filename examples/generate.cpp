// Streams the tokens that a model puts after some token ids.

#include <iostream>
#include <string>
#include <vector>

#include <kjit/kjit.hpp>

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: generate FOLDER TOKEN...\n";
    return 2;
  }
  std::vector<int> prompt;
  for (int i = 2; i < count; ++i) prompt.push_back(std::stoi(arguments[i]));

  const kjit::Context gpu;
  const kjit::Compiler compiler{gpu};
  auto decoder = kjit::Decoder::load(compiler, arguments[1]);
  const auto show = [](int token) { return static_cast<bool>(std::cout << token << std::endl); };
  decoder.generate(prompt, {.max_tokens = 32, .temperature = 0.7, .top_p = 0.9, .on_token = show});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
