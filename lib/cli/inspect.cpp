#include <algorithm>

#include "cli/inputs.hpp"
#include "core/access.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/disk_cache.hpp"
#include "jit/kernel_names.hpp"
#include "jit/sass.hpp"

namespace kjit::cli {
namespace {

using Mnemonics = std::map<std::string, int>;

bool is_key(const std::string& text) {
  std::error_code ignored;
  return !text.empty() && lowercase(text).find_first_not_of("0123456789abcdef-") == std::string::npos &&
         !fs::exists(text, ignored);
}

jit::Entry find_entry(const std::string& start, const Options& options) {
  const jit::DiskCache cache{jit::default_cache_dir(), 0};
  auto items = cache.list();
  std::erase_if(items, [&](const auto& item) { return !item.key.starts_with(lowercase(start)); });
  if (items.size() > 1) fail("{} keys start with {}; give more of one", items.size(), quote(start));
  auto entry = items.empty() ? std::nullopt : blaming(items[0].key, [&] { return cache.read(items[0].key); });
  if (!entry) fail("{} is neither a file nor a key in {}", quote(start), quote(cache.folder().native()));
  if (!options.arch.empty() && parse_arch(options.arch) != entry->arch) {
    fail("{} is for {}; to see another target, give its spec", entry->key(), to_string(entry->arch));
  }
  return std::move(*entry);
}

std::vector<jit::Entry> chosen_entries(const Options& options) {
  require_source_for_flags(options);
  std::vector<jit::Entry> entries;
  for (const std::string& name : options.specs) {
    if (is_key(name)) {
      entries.push_back(find_entry(name, options));
      continue;
    }
    const Compiler compiler{chosen_arch(options), chosen_tuning(options)};
    if (is_source(name)) {
      entries.push_back(state_of(compile_source(options, compiler, name)));
      continue;
    }
    for (const auto& op : registry::compile_all(compiler, chosen_specs({name}, compiler.arch()))) {
      entries.push_back(state_of(op->binary()));
      entries.back().spec = op->spec().dump();  // several specs can share one kernel
    }
  }
  return entries;
}

void print_instructions(const Mnemonics& mnemonics) {
  int total = 0;
  std::vector<std::string> tensor_core;
  std::vector<std::string> memory;
  for (const auto& [mnemonic, count] : mnemonics) {
    total += count;
    const std::string item = fmt::format("{} x{}", mnemonic, count);
    if (jit::is_tensor_core(mnemonic)) tensor_core.push_back(item);
    if (mnemonic.starts_with("LDG") || mnemonic.starts_with("STG") || mnemonic.starts_with("UTMA"))
      memory.push_back(item);
  }
  fmt::print("SASS          {} instructions\nglobal memory {}\ntensor cores  {}\n", total,
             memory.empty() ? "none" : join(memory), tensor_core.empty() ? "none" : join(tensor_core));
}

void print_summary(const jit::Entry& entry) {
  fmt::print("key           {}\nspec          {}\ntarget        {}\n", entry.key(), entry.spec,
             to_string(entry.arch));
  for (const KernelResources& kernel : entry.kernels) {
    fmt::print(
        "kernel        {}: {} registers, {} bytes of static shared memory, {} bytes of stack, {} bytes of "
        "spills\n",
        jit::readable_name(kernel.name), kernel.registers, kernel.shared_bytes, kernel.stack_bytes,
        kernel.spill_bytes);
  }
  try {
    print_instructions(jit::count_mnemonics(jit::disassemble(entry.cubins())));
  } catch (const Unavailable& error) {
    fmt::print("SASS          unknown: {}\n", error.what());
  }
}

/// Verdicts go to stderr, so that stdout stays the text that was asked for.
bool meets(const jit::Entry& entry, const std::vector<std::string>& patterns) {
  const Mnemonics mnemonics = jit::count_mnemonics(jit::disassemble(entry.cubins()));
  std::fflush(stdout);
  bool all_found = true;
  for (const std::string& pattern : patterns) {
    const auto found = std::ranges::find_if(
        mnemonics, [&](const auto& item) { return jit::mnemonic_matches(item.first, pattern); });
    all_found = all_found && found != mnemonics.end();
    fmt::print(stderr, "expected {}: {}\n", quote(pattern),
               found == mnemonics.end() ? "NOT FOUND" : "found " + found->first);
  }
  return all_found;
}

}  // namespace

Status inspect(const Options& options) {
  Status status = success;
  for (const jit::Entry& entry : chosen_entries(options)) {
    if (options.source || options.ptx || options.sass) {
      fmt::print("{}", options.source ? entry.source
                       : options.ptx  ? entry.ptx
                                      : jit::disassemble(entry.cubins()));
    } else {
      print_summary(entry);
    }
    if (!options.expect.empty() && !meets(entry, options.expect)) status = failed;
  }
  return status;
}

}  // namespace kjit::cli
