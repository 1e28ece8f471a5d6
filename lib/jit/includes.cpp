#include "jit/includes.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <deque>
#include <unordered_set>
#include <utility>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/text.hpp"
#include "jit/embedded.hpp"
#include "jit/include_macros.hpp"

namespace kjit::jit {
namespace {

/// Windows editors add a byte order mark and carriage returns, and neither should change a key.
void remove_editor_marks(std::string& text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  auto kept = text.find("\r\n");
  if (kept == std::string::npos) return;
  for (auto i = kept; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
}

/// The same for every path that leads to one file or folder. Empty if there is none of that `type`.
std::string identity_of(const std::string& path, mode_t type) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0 || (status.st_mode & S_IFMT) != type) return {};
  return fmt::format("//{}:{}", status.st_dev, status.st_ino);
}

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

/// The library's form is slow, and most paths have it already.
std::string normal(const std::string& path) {
  std::string_view rest = path;
  while (rest.starts_with("../")) rest.remove_prefix(3);
  const bool is_normal = rest.find("./") == std::string::npos && path.find("//") == std::string::npos;
  return is_normal ? path : fs::path{path}.lexically_normal().native();
}

/// Of a normal name, from a folder that is normal too.
std::string normal(std::string folder, std::string_view name) {
  for (; name.starts_with("../") && folder.size() > 1 && !folder.ends_with("../"); name.remove_prefix(3))
    folder.resize(folder.rfind('/', folder.size() - 2) + 1);
  return normal(folder.append(name));
}

int parents_in(std::string_view path) { return static_cast<int>(std::ranges::count(split(path, '/'), "..")); }

/// `-DNAME=value`, as a #define has it.
std::string definition_in(std::string_view option) {
  for (const std::string_view prefix : {"-D", "--define-macro"}) {
    if (!trim(option).starts_with(prefix)) continue;
    std::string text{trim(option).substr(prefix.size())};
    text.erase(0, text.find_first_not_of(" ="));
    const std::size_t equals = text.find('=');
    return equals == std::string::npos ? text + " 1" : text.replace(equals, 1, " ");
  }
  return {};
}

/// A file, as an include has reached it.
struct Visit {
  SourceFile* file;
  std::string path;
  std::string name;  // within its folder of the search
  int folder = -1;
};

class Gatherer {
 public:
  Gatherer(Unit& unit, FindHeader standard) : unit_{unit}, standard_{standard} {
    definitions_.push_back(fmt::format("__CUDA_ARCH__ {}0", compute_capability(unit.arch)));
    std::ranges::transform(unit.options, std::back_inserter(definitions_), definition_in);
    for (const std::string& definition : definitions_) macros_.define(definition);
    for (SourceFile& file : std::exchange(unit.files, {})) add(std::move(file));
  }

  void run() {
    for (std::size_t i = 0; i < unit_.roots; ++i) reach({&files_[i], files_[i].name, files_[i].name});
    for (std::size_t done = 0; done < visits_.size();) {
      while (done < visits_.size()) scan(visits_[done++]);
      for (const auto& [from, directive] : indirect_) {
        for (const HeaderName& header : macros_.headers_in(directive)) {
          unit_.literal = false;
          unspelt_.emplace(header.name, find(*from, header));
          unit_.by_name &= !header.next;
        }
      }
    }
    unit_.by_name &= std::ranges::all_of(unspelt_, [&](const auto& lookup) {
      return lookup.second != nullptr ? lookup.second->name == lookup.first : !names_.contains(lookup.first);
    });
    std::ranges::move(files_, std::back_inserter(unit_.files));
  }

 private:
  SourceFile& add(SourceFile file) {
    bytes_ += file.written.size();
    SourceFile& added = files_.emplace_back(std::move(file));
    if (bytes_ > max_source_bytes || files_.size() > max_source_files) {
      fail("{}: the source and its headers pass the limit of {} or {} files", files_[0].name,
           format_bytes(max_source_bytes), max_source_files);
    }
    if (added.written.find('\0') != std::string::npos)
      fail("{} holds a NUL byte; save it as UTF-8", quote(added.name));
    remove_editor_marks(added.written);
    while (!names_.insert(added.name).second) added.name += '~';
    return *(known_[added.identity] = &added);
  }

  /// A file is scanned once for each folder that it is reached in, since that is where its includes start.
  SourceFile* reach(Visit visit) {
    SourceFile* file = visit.file;
    file->paths.insert(visit.path);
    const auto [folder, is_new] = folder_ids_.try_emplace(folder_of(visit.path));
    if (is_new)
      folder->second =
          visit.path.starts_with('/') ? identity_of(folder->first, S_IFDIR) : normal(folder->first);
    if (visited_.emplace(file, folder->second).second) visits_.push_back(std::move(visit));
    return file;
  }

  void scan(const Visit& visit) {
    const std::string_view source = visit.file->written;
    std::string respelt;
    std::size_t copied = 0;
    for (const Directive& directive : directives_of(source)) {
      const auto name = directive.name == "include" ? header_name(directive.rest) : std::nullopt;
      if (directive.name == "define") {
        macros_.define(directive.rest);
      } else if (name) {
        const SourceFile* found = find(visit, {std::string{*name}, directive.rest[0] == '"'});
        if (found == nullptr) unspelt_.emplace(*name, nullptr);
        if (found == nullptr || found->name == *name) continue;
        const auto start = static_cast<std::size_t>(name->data() - source.data());
        respelt.append(source.substr(copied, start - copied)).append(found->name);
        copied = start + name->size();
      } else if (directive.name.starts_with("include") || directive.name == "if" ||
                 directive.name == "elif") {
        indirect_.emplace_back(&visit, directive);
      }
    }
    if (copied > 0) respelt.append(source.substr(copied));
    // A raw string may have lines that look like includes.
    if (copied > 0 && source.find("R\"") != std::string_view::npos) unit_.by_name = false;
    if (scanned_.insert(visit.file).second) {
      visit.file->respelt = std::move(respelt);
    } else if (respelt != visit.file->respelt) {
      unit_.literal = unit_.by_name = false;
    }
  }

  const SourceFile* find(const Visit& from, const HeaderName& header) {
    const bool for_toolkit = from.folder >= unit_.own_folders;
    const auto [known, is_new] = found_.try_emplace(
        std::string{header.quoted ? '"' : '<', header.next ? 'n' : ' ', for_toolkit ? 't' : ' '} +
        header.name + '\0' + (header.quoted ? folder_of(from.path) : ""));
    if (!is_new) return known->second;
    const SourceFile*& found = known->second;
    fmt::format_to(std::back_inserter(unit_.lookups), "\n{} {} {} {}:", from.name, header.name, header.quoted,
                   header.next);
    unit_.most_parents = std::max(unit_.most_parents, parents_in(header.name));

    // An #include_next may start anywhere along the search, so it needs all that it could find.
    const auto ends_with = [&](const SourceFile* file, int place) {
      if (file != nullptr)
        fmt::format_to(std::back_inserter(unit_.lookups), " {} {}", place, (found = file)->name);
      return file != nullptr && !header.next;
    };
    const std::string name = normal(header.name);
    if (header.quoted && !name.starts_with('/')) {
      const Visit beside{nullptr, folder_of(from.path) + header.name, normal(folder_of(from.name), name),
                         from.folder};
      if (ends_with(open(beside), -2)) return found;
    }
    const bool given = ends_with(open({nullptr, header.name, name}), -1);
    if (found != nullptr && name.starts_with('/')) unit_.absolute_names.insert(header.name);
    if (given || name.starts_with('/')) return found;
    for (int i = 0; i <= std::ssize(unit_.folders); ++i) {
      if (i == unit_.own_folders && ends_with(open_standard(name, for_toolkit), -3)) break;
      if (i < std::ssize(unit_.folders) &&
          ends_with(open({nullptr, unit_.folders[i] / header.name, name, i}), i))
        break;
    }
    unit_.complete &= found != nullptr && !header.next;
    return found;
  }

  /// A header in memory takes the place of any file of its name.
  const SourceFile* open(Visit visit) {
    const auto given = unit_.headers.find(visit.name);
    const EmbeddedFile* own = visit.name.starts_with("kjit/") ? find_embedded(visit.name) : nullptr;
    const bool in_memory = given != unit_.headers.end() || own != nullptr || known_.contains(visit.name);
    if (!in_memory && !visit.path.starts_with('/')) return nullptr;
    const std::string identity = in_memory ? visit.name : identity_of(visit.path, S_IFREG);
    if (identity.empty()) return nullptr;
    if (const auto known = known_.find(identity); known != known_.end()) {
      visit.file = known->second;
    } else {
      visit.file = &add({.name = names_.contains(visit.name)
                                     ? fmt::format("include_dirs[{}]/{}", visit.folder, visit.name)
                                     : visit.name,
                         .written = !in_memory                     ? read_file(visit.path, max_source_bytes)
                                    : given != unit_.headers.end() ? given->second
                                                                   : std::string{own->text},
                         .identity = identity});
    }
    return reach(std::move(visit));
  }

  const SourceFile* open_standard(const std::string& name, bool for_toolkit) {
    const std::string path = fmt::format("{}/{}", standard_folder, name);
    if (const auto known = known_.find(path); known != known_.end()) return known->second;
    std::optional<std::string> text = standard_ != nullptr ? standard_(name, for_toolkit) : std::nullopt;
    return text ? reach({&add({.name = name, .written = *std::move(text), .identity = path}), path, path})
                : nullptr;
  }

  Unit& unit_;
  FindHeader standard_;
  std::deque<std::string> definitions_;
  IncludeMacros macros_;
  std::deque<SourceFile> files_;
  std::unordered_map<std::string, SourceFile*> known_;  // by identity
  std::unordered_set<std::string> names_;
  std::uint64_t bytes_ = 0;
  std::deque<Visit> visits_;
  std::set<std::pair<const SourceFile*, std::string>> visited_;
  std::unordered_map<std::string, std::string> folder_ids_;
  std::set<const SourceFile*> scanned_;
  std::set<std::pair<std::string, const SourceFile*>>
      unspelt_;  // names that stay as they are, and what they find
  std::vector<std::pair<const Visit*, Directive>>
      indirect_;  // which may name a header, in another way than plainly
  std::unordered_map<std::string, const SourceFile*> found_;  // by all that decides a search
};

}  // namespace

void gather_includes(Unit& unit, FindHeader standard) { Gatherer{unit, standard}.run(); }

}  // namespace kjit::jit
