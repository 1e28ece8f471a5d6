#include "jit/includes.hpp"

#include <deque>
#include <optional>
#include <set>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/text.hpp"
#include "jit/embedded.hpp"

namespace kjit::jit {
namespace {

constexpr auto npos = std::string_view::npos;

/// The name in `#include "name"` or `#include <name>`, as a part of `line`.
std::optional<std::string_view> included_name(std::string_view line) {
  for (const std::string_view token : {"#", "include"}) {
    line = trim(line);
    if (!line.starts_with(token)) return std::nullopt;
    line.remove_prefix(token.size());
  }
  line = trim(line);
  if (!line.starts_with('"') && !line.starts_with('<')) return std::nullopt;
  const auto end = line.find(line[0] == '<' ? '>' : '"', 1);
  if (end == npos) return std::nullopt;
  return line.substr(1, end - 1);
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
  explicit Gatherer(const Program& program) : program_{program} {
    for (const auto& [name, text] : program.headers) headers_[fs::path{name}.lexically_normal()] = &text;
  }

  std::vector<SourceFile> run(std::vector<SourceFile> roots) {
    for (SourceFile& root : roots) add(std::move(root));
    std::vector<SourceFile> done;
    for (; !pending_.empty(); pending_.pop_front()) {
      done.push_back({pending_.front().name, follow_includes(pending_.front())});
    }
    return done;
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
      const auto written = included_name(text.substr(line_start, hash - line_start));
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
      if (auto text = find(name)) {
        add({name, std::move(*text)});
        return name;
      }
    }
    return std::string{written};
  }

  std::optional<std::string> find(const std::string& name) const {
    if (const auto header = headers_.find(name); header != headers_.end()) return *header->second;
    if (const EmbeddedFile* file = find_embedded(name)) return std::string{file->text};
    if (name.starts_with('/')) return read_header(name);
    for (const fs::path& folder : program_.include_dirs) {
      if (auto text = read_header(folder / name)) return text;
    }
    return std::nullopt;
  }

  static std::optional<std::string> read_header(const fs::path& path) {
    std::error_code ignored;
    if (!fs::is_regular_file(path, ignored)) return std::nullopt;
    return read_file(path, max_source_bytes);
  }

  const Program& program_;
  std::map<std::string, const std::string*> headers_;
  std::deque<SourceFile> pending_;
  std::set<std::string> names_;
  std::uint64_t bytes_ = 0;
};

}  // namespace

std::vector<SourceFile> gather_includes(std::vector<SourceFile> roots, const Program& program) {
  return Gatherer{program}.run(std::move(roots));
}

}  // namespace kjit::jit
