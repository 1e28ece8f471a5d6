// The parity gate's prompts. A corpus stores its own, so changing these spoils none.

#include <fmt/core.h>

#include "eval/corpus.hpp"

namespace kjit::models {
namespace {

constexpr const char* written[] = {
    "A",
    "1",
    "Once upon",
    "The capital of Australia is",
    "Water boils at a lower temperature on a mountain because",
    "The three largest planets of the solar system are",
    "Question: Which gas do plants take in to make sugar?\nAnswer:",
    "The Rosetta Stone mattered to scholars because it",
    "In 1969, people first walked on",
    "Iron rusts faster in sea water than in fresh water, since",
    "A violin has four strings, tuned to",
    "The difference between weather and climate is",
    "List the days of the week, starting on Thursday:",
    "17 + 26 =",
    "2, 3, 5, 7, 11, 13, 17,",
    "A train covers 180 km in 2.5 hours. Its mean speed in km/h is",
    "Solve for x: 3x - 7 = 2x + 5.\nStep 1:",
    "\\int_0^1 x^2 \\, dx =",
    "def greatest_common_divisor(a, b):\n",
    "import json\n\nwith open(path, encoding=\"utf-8\") as file:\n    settings =",
    "#include <vector>\n\nint sum(const std::vector<int>& values) {\n",
    "fn largest(numbers: &[i32]) -> Option<i32> {",
    "SELECT town, COUNT(*) FROM orders WHERE total > 100 GROUP",
    "#!/bin/sh\n# Renames every .jpeg in this folder to .jpg\nfor",
    "{\"name\": \"kettle\", \"watts\": 2200, \"colours\": [",
    "<table>\n  <tr><th>River</th><th>Length</th></tr>\n  <tr><td>",
    "__global__ void add(float* sum, const float* term, int count) {\n  int i =",
    "Le marché ouvre à sept heures, et les premiers clients",
    "Im Winter friert der See zu, und die Kinder",
    "Para hacer una tortilla se necesitan huevos, patatas y",
    "Утром шёл дождь, поэтому мы",
    "Η θάλασσα ήταν ήσυχη και το καράβι",
    "长江是中国最长的河流，它",
    "请用一句话解释什么是光合作用。",
    "駅から図書館までは歩いて",
    "오늘은 날씨가 좋아서 공원에",
    "تشرق الشمس من الشرق و",
    "भारत में मानसून आम तौर पर जून में",
    "ข้าวเป็นอาหารหลักของ",
    "🌧️ + 🌞 =",
    "   \t\n\n   indented,\r\nwith odd     spacing and",
    "tick tock tick tock tick tock tick tock tick tock tick tock tick",
    "Translate into French.\nEnglish: The bridge is closed until Monday.\nFrench:",
    "Customer: My parcel came with a cracked lid.\nShop: I am sorry to hear that.",
    "The lighthouse stood on a rock a mile from the shore. Twice a month a boat brought oil, flour and "
    "letters, unless "
    "the wind was in the north, when nothing could land. That winter the wind stayed in the north for seven "
    "weeks. By "
    "the sixth the keeper had burnt the chairs to spare the oil, and was writing the log in the margins of "
    "an almanac. "
    "On the last night of January he climbed the stairs as usual, looked out, and saw",
};

/// A list that the end asks about, so that the answer depends on the far past.
std::string ledger(int entries) {
  constexpr const char* goods[] = {"rope", "salt", "nails", "tea", "canvas", "soap", "lamps"};
  std::string text = "The store's ledger.\n";
  for (int i = 1; i <= entries; ++i)
    text += fmt::format("Shelf {} holds {} boxes of {}.\n", i, i * 37 % 89 + 2, goods[i * 3 % 7]);
  return text + "Shelf 2 holds";
}

}  // namespace

std::vector<CorpusItem> fixed_prompts() {
  std::vector<CorpusItem> items;
  for (const char* prompt : written) items.push_back({items.size(), prompt});
  for (const int entries : {4, 9, 18, 28, 60}) items.push_back({items.size(), ledger(entries)});
  return items;
}

}  // namespace kjit::models
