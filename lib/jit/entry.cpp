#include "jit/entry.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/json.hpp"
#include "core/text.hpp"

namespace kjit::jit {
namespace {

constexpr std::string_view plain_magic = "kjit-entry 1";
constexpr std::string_view magic = "kjit-entry 2";  // with parts or symbols

struct Section {
  const char* name;
  std::string Entry::*bytes;
};
constexpr std::array<Section, 5> sections{{{"spec", &Entry::spec},
                                           {"log", &Entry::log},
                                           {"source", &Entry::source},
                                           {"ptx", &Entry::ptx},
                                           {"cubin", &Entry::cubin}}};

std::string_view take(std::string_view& bytes, std::size_t count) {
  if (count > bytes.size()) fail("it is cut short");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

std::string_view take_line(std::string_view& bytes) {
  const std::string_view line = take(bytes, bytes.find('\n'));
  bytes.remove_prefix(1);
  return line;
}

KernelResources resources_from(const Json& json) {
  const auto number = [&](const char* key) { return static_cast<int>(json.at(key).integer()); };
  return {json.at("name").string(), number("registers"), number("shared_bytes"), number("stack_bytes"),
          number("spill_bytes")};
}

}  // namespace

std::vector<std::string_view> Entry::cubins() const {
  std::vector<std::string_view> all{cubin};
  for (const Part& part : later_parts) all.emplace_back(part.cubin);
  return all;
}

std::size_t Entry::cubin_of(const std::string& symbol) const {
  for (std::size_t i = 0; i < later_parts.size(); ++i) {
    if (std::ranges::count(later_parts[i].kernels, symbol) > 0) return i + 1;
  }
  return 0;
}

Json to_json(const std::vector<KernelResources>& kernels) {
  Json::Array array;
  for (const KernelResources& kernel : kernels) {
    array.emplace_back(Json::Object{{"name", kernel.name},
                                    {"registers", kernel.registers},
                                    {"shared_bytes", kernel.shared_bytes},
                                    {"stack_bytes", kernel.stack_bytes},
                                    {"spill_bytes", kernel.spill_bytes}});
  }
  return array;
}

std::string encode(const Entry& entry) {
  Json::Object sizes;
  for (const Section& section : sections) sizes.emplace_back(section.name, (entry.*section.bytes).size());
  Json::Object header{{"kernel_hash", entry.kernel_hash},
                      {"nvrtc_build", entry.nvrtc_build},
                      {"arch", to_string(entry.arch)},
                      {"kernels", to_json(entry.kernels)},
                      {"sizes", std::move(sizes)}};
  Json::Array parts;
  for (const auto& [cubin, kernels] : entry.later_parts)
    parts.emplace_back(
        Json::Object{{"size", cubin.size()}, {"kernels", Json::Array(kernels.begin(), kernels.end())}});
  const bool plain = parts.empty() && entry.symbols.empty();
  if (!plain)
    header.insert(header.end(),
                  {{"parts", parts}, {"symbols", Json::Object(entry.symbols.begin(), entry.symbols.end())}});
  std::string body = Json{header}.dump() + "\n";
  for (const Section& section : sections) body += entry.*section.bytes;
  for (const Entry::Part& part : entry.later_parts) body += part.cubin;
  return fmt::format("{}\n{}\n{}", plain ? plain_magic : magic, checksum(body), body);
}

Entry decode(std::string_view bytes) {
  const std::string_view first = take_line(bytes);
  if (first != magic && first != plain_magic) {
    fail("it starts with {}, not {}", quote(first.substr(0, 20)), quote(magic));
  }
  const std::string_view stated = take_line(bytes);
  if (stated != checksum(bytes)) fail("its checksum does not match");

  const Json header = Json::parse(take_line(bytes));
  Entry entry;
  entry.kernel_hash = header.at("kernel_hash").string();
  entry.nvrtc_build = header.at("nvrtc_build").string();
  entry.arch = parse_arch(header.at("arch").string());
  for (const Json& kernel : header.at("kernels").array()) entry.kernels.push_back(resources_from(kernel));
  for (const Section& section : sections) {
    entry.*section.bytes =
        take(bytes, static_cast<std::size_t>(header.at("sizes").at(section.name).integer()));
  }
  if (first == plain_magic) return entry;
  for (const Json& part : header.at("parts").array()) {
    entry.later_parts.push_back(
        {std::string{take(bytes, static_cast<std::size_t>(part.at("size").integer()))}});
    for (const Json& kernel : part.at("kernels").array())
      entry.later_parts.back().kernels.push_back(kernel.string());
  }
  for (const auto& [name, symbol] : header.at("symbols").object()) entry.symbols[name] = symbol.string();
  return entry;
}

}  // namespace kjit::jit
