#include "ops/gram/gram_file.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

fs::path fixture() { return build_dir() / "fixtures/gram-1.safetensors"; }

std::vector<float> packed_of(const fs::path& path) {
  const ops::GramFile file{path};
  std::vector<float> packed(GramAccumulator::bytes_for(file.columns()) / sizeof(float));
  file.read(0, packed);
  return packed;
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a Gram file of version 1 opens, and is written the same today") {
  const std::vector<float> packed{17, 22, 27, 29, 36, 45};
  CHECK(ops::GramFile{fixture()}.rows() == 2);
  CHECK(packed_of(fixture()) == packed);

  const TempDir folder;
  ops::GramFile::write(folder / "h", 3, 2,
                       [&](const ByteSink& sink) { sink(std::as_bytes(std::span{packed})); });
  CHECK(read_text(folder / "h") == read_text(fixture()));
}

TEST_CASE("a Gram file cut at any byte is refused as truncated") {
  const TempDir folder;
  const std::string whole = read_text(fixture());
  for (std::size_t size = 0; size < whole.size(); ++size) {
    CHECK_ERROR(FileError, "truncated", ops::GramFile{folder.write("cut", whole.substr(0, size))});
  }
}

TEST_CASE("a damaged Gram file is refused with the cause") {
  const TempDir folder;
  const auto with = [&](std::string_view from, std::string_view to) {
    std::string bytes = read_text(fixture());
    return packed_of(folder.write("h", bytes.replace(bytes.find(from), from.size(), to)));
  };
  CHECK_ERROR(FileError, "update kjit", with(R"("version":"1")", R"("version":"2")"));
  CHECK_ERROR(FileError, "format as kjit-gram", with("kjit-gram", "kjit-else"));
  CHECK_ERROR(FileError, R"(expected F32 [10], got "F32" [6])", with(R"("columns":"3")", R"("columns":"4")"));
  CHECK_ERROR(FileError, "rows: expected digits", with(R"("rows":"2")", R"("rows":"x")"));
  CHECK_ERROR(FileError, "data_offsets", with("[0,24]", "[4,24]"));
  CHECK_ERROR(FileError, "is unknown", with("F32", "Q32"));
  CHECK_ERROR(FileError, R"("packed" is missing)", with("packed", "picked"));
  CHECK_ERROR(FileError, "element 0 of H is not finite", with("\x88\x41", "\xc0\x7f"));
  CHECK_ERROR(FileError, "not a safetensors file",
              packed_of(folder.write("text", "plain text, and no more")));
}

TEST_CASE("a write that fails leaves the old file and nothing else") {
  const TempDir folder;
  const fs::path path = folder.write("h", "old");
  CHECK_ERROR(Error, "lost",
              ops::GramFile::write(path, 3, 2, [](const ByteSink& /*sink*/) { throw Error{"lost"}; }));
  CHECK(read_text(path) == "old");
  CHECK(std::distance(fs::directory_iterator{folder.path()}, {}) == 1);
}

TEST_SUITE_END();

}  // namespace kjit::test
