// Continues one prompt in four ways at once: with each of its four likeliest next tokens, and then greedily.

#include <algorithm>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include <kjit/kjit.hpp>

namespace {

std::vector<int> likeliest(std::span<const float> logits, int count) {
  std::vector<int> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::partial_sort(tokens, tokens.begin() + count, std::greater{},
                            [&](int token) { return logits[token]; });
  tokens.resize(count);
  return tokens;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: batch FOLDER TOKEN...\n";
    return 2;
  }
  std::vector<int> prompt;
  for (int i = 2; i < count; ++i) prompt.push_back(std::stoi(arguments[i]));

  constexpr int ways = 4;
  const kjit::Context gpu;
  const auto model = kjit::Model::load(kjit::Compiler{gpu}, arguments[1]);
  kjit::Cache cache{model, {.sequences = ways, .max_context = static_cast<int>(prompt.size()) + 16}};
  const kjit::SequenceId first = cache.add();
  model.forward(cache, std::vector<kjit::Feed>{{first, prompt}});

  std::vector<int> next = likeliest(cache.logits(), ways);
  std::vector<kjit::Feed> batch(ways);
  for (int i = 0; i < ways; ++i) batch[i] = {i == 0 ? first : cache.fork(first), {&next[i], 1}};
  const std::size_t row = model.vocabulary();
  for (int step = 0; step < 16; ++step) {
    for (const int token : next) std::cout << token << '\t';
    std::cout << '\n';
    model.forward(cache, batch);
    const std::vector<float> logits = cache.logits();
    for (int i = 0; i < ways; ++i) next[i] = likeliest({&logits[i * row], row}, 1)[0];
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
