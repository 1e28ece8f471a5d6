#include "jit/includes.hpp"

#include <deque>
#include <optional>
#include <set>
#include <utility>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/text.hpp"
#include "jit/embedded.hpp"
#include "jit/include_macros.hpp"

namespace kjit::jit {
namespace {

constexpr auto npos = std::string_view::npos;
constexpr std::string_view own_prefix = "kjit/";

/// What follows `#include`, as a part of `line`.
std::string_view include_operand(std::string_view line) {
  for (const std::string_view token : {"#", "include"}) {
    line = trim(line);
    if (!line.starts_with(token)) return {};
    line.remove_prefix(token.size());
  }
  return trim(line);
}

/// The name in `"name"` or `<name>`.
std::optional<std::string_view> header_name(std::string_view operand) {
  if (!operand.starts_with('"') && !operand.starts_with('<')) return std::nullopt;
  const auto end = operand.find(operand[0] == '<' ? '>' : '"', 1);
  if (end == npos) return std::nullopt;
  return operand.substr(1, end - 1);
}

/// Windows editors add a byte order mark and carriage returns, and neither should change a key.
void remove_editor_marks(std::string& text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  auto kept = text.find("\r\n");
  if (kept == npos) return;
  for (auto i = kept; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
}

class Gatherer {
 public:
  Gatherer(Unit& unit, const Program& program) : unit_{unit}, program_{program} {
    for (const auto& [name, text] : program.headers) headers_[fs::path{name}.lexically_normal()] = &text;
    for (const SourceFile& file : unit.files) names_.insert(file.name);
  }

  /// Gives the includes that it did not find.
  std::set<std::string> run(std::vector<SourceFile> roots) {
    for (SourceFile& root : roots) add(std::move(root));
    while (!pending_.empty()) {
      for (; !pending_.empty(); pending_.pop_front())
        unit_.files.push_back({pending_.front().name, follow_includes(pending_.front())});
      for (const std::string& operand : macros_.expansions()) {
        if (const auto name = header_name(operand)) resolve(*name, "");
      }
    }
    return std::exchange(missing_, {});
  }

  std::optional<std::string> find(const std::string& name) const {
    if (const auto header = headers_.find(name); header != headers_.end()) return *header->second;
    if (const EmbeddedFile* file = name.starts_with(own_prefix) ? find_embedded(name) : nullptr)
      return std::string{file->text};
    if (name.starts_with('/')) return read_header(name);
    for (const fs::path& folder : program_.include_dirs) {
      if (auto text = read_header(folder / name)) return text;
    }
    return std::nullopt;
  }

 private:
  void add(SourceFile file) {
    bytes_ += file.text.size();
    names_.insert(file.name);
    if (bytes_ > max_source_bytes || names_.size() > max_source_files) {
      fail("{}: the source and its headers pass the limit of {} or {} files", program_.name,
           format_bytes(max_source_bytes), max_source_files);
    }
    if (file.text.find('\0') != npos) fail("{} holds a NUL byte; save it as UTF-8", quote(file.name));
    remove_editor_marks(file.text);
    pending_.push_back(std::move(file));
  }

  std::string follow_includes(const SourceFile& file) {
    const std::string_view text = file.text;
    std::string respelt;
    std::size_t copied = 0;
    for (auto hash = text.find('#'); hash != npos; hash = text.find('#', hash)) {
      const auto line_start = text.rfind('\n', hash) + 1;
      hash = std::min(text.find('\n', hash), text.size());
      const std::string_view line = text.substr(line_start, hash - line_start);
      const std::string_view operand = include_operand(line);
      const auto written = header_name(operand);
      if (!written) operand.empty() ? macros_.note_definition(line) : macros_.note_use(operand);
      if (!written) continue;
      const auto start = static_cast<std::size_t>(written->data() - text.data());
      respelt.append(text.substr(copied, start - copied));
      respelt.append(resolve(*written, text[start - 1] == '"' ? file.name : ""));
      copied = start + written->size();
    }
    return respelt.append(text.substr(copied));
  }

  /// Looks beside `includer` first, as compilers do for a name in quotes.
  std::string resolve(std::string_view written, const fs::path& includer) {
    for (const fs::path& folder : {includer.parent_path(), fs::path{}}) {
      std::string name = (folder / written).lexically_normal();
      if (names_.contains(name)) return name;
      if (auto text = missing_.contains(name) ? std::nullopt : find(name)) {
        add({name, std::move(*text)});
        return name;
      }
    }
    missing_.emplace(written);
    return std::string{written};
  }

  static std::optional<std::string> read_header(const fs::path& path) {
    std::error_code ignored;
    if (!fs::is_regular_file(path, ignored)) return std::nullopt;
    return read_file(path, max_source_bytes);
  }

  Unit& unit_;
  const Program& program_;
  std::map<std::string, const std::string*> headers_;
  std::deque<SourceFile> pending_;
  std::set<std::string> names_;
  std::set<std::string> missing_;
  IncludeMacros macros_;
  std::uint64_t bytes_ = 0;
};

}  // namespace

void gather_includes(Unit& unit, const Program& program) {
  std::vector<SourceFile> roots = std::exchange(unit.files, {});
  unit.missing = Gatherer{unit, program}.run(std::move(roots));
}

void gather_missing(Unit& unit, const std::vector<fs::path>& folders, FindHeader standard) {
  const Program outside{.name = unit.files[0].name, .include_dirs = folders};
  Gatherer gatherer{unit, outside};
  std::set<std::string> missing = unit.missing;
  for (const bool for_toolkit : {false, true}) {
    std::vector<SourceFile> roots;
    for (const std::string& name : missing) {
      std::optional<std::string> text = standard(name, for_toolkit);
      if (!text && !for_toolkit) text = gatherer.find(name);
      if (text) roots.push_back({name, std::move(*text)});
    }
    missing = gatherer.run(std::move(roots));
  }
}

}  // namespace kjit::jit
