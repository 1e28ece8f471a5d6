#include "jit/nvrtc.hpp"

#include <dlfcn.h>
#include <nvrtc.h>

#include <cstdio>
#include <map>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "jit/build_id.hpp"
#include "jit/toolkit.hpp"

namespace kjit::jit {
namespace {

using Version = std::pair<int, int>;

/// An installed library ends in its whole version, and a wheel's has the builtins beside it. Loading it to
/// ask would make a cache hit a hundred times slower.
std::optional<Version> version_in_names(const fs::path& library) {
  std::error_code ignored;
  const fs::path file = fs::canonical(library, ignored);
  Version version;
  if (std::sscanf(file.filename().c_str(), "libnvrtc.so.%9d.%9d", &version.first, &version.second) == 2)
    return version;
  for (const fs::path& other : fs::directory_iterator{file.parent_path(), ignored}) {
    if (std::sscanf(other.filename().c_str(), "libnvrtc-builtins.so.%9d.%9d", &version.first,
                    &version.second) == 2 &&
        file.filename() == fmt::format("libnvrtc.so.{}", version.first))
      return version;
  }
  return std::nullopt;
}

std::string without_terminator(std::string text) {
  if (text.ends_with('\0')) text.pop_back();
  return text;
}

}  // namespace

class Nvrtc::Library {
  fs::path path_;
  void* handle_ = open();

 public:
#define KJIT_SYMBOL(name) const decltype(&nvrtc##name) name = symbol<decltype(&nvrtc##name)>("nvrtc" #name)
  KJIT_SYMBOL(Version);
  KJIT_SYMBOL(GetErrorString);
  KJIT_SYMBOL(CreateProgram);
  KJIT_SYMBOL(DestroyProgram);
  KJIT_SYMBOL(CompileProgram);
  KJIT_SYMBOL(GetProgramLogSize);
  KJIT_SYMBOL(GetProgramLog);
  KJIT_SYMBOL(GetPTXSize);
  KJIT_SYMBOL(GetPTX);
  KJIT_SYMBOL(GetCUBINSize);
  KJIT_SYMBOL(GetCUBIN);
  KJIT_SYMBOL(AddNameExpression);
  KJIT_SYMBOL(GetLoweredName);
#undef KJIT_SYMBOL

  using Program = std::shared_ptr<std::remove_pointer_t<nvrtcProgram>>;

  int major = 0;
  int minor = 0;

  explicit Library(fs::path path) : path_{std::move(path)} {
    check(Version(&major, &minor));
    // NVRTC opens its builtins by name alone, which fails unless its folder is on the loader's path.
    const auto builtins = path_.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
    ::dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  }

  Program create_program(const Unit& unit) const {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const SourceFile& file : unit.files) {
      names.push_back(file.name.c_str());
      texts.push_back(file.text().c_str());
    }
    nvrtcProgram program = nullptr;
    check(CreateProgram(&program, texts[0], names[0], static_cast<int>(names.size() - 1), texts.data() + 1,
                        names.data() + 1));
    Program owned{program, [this](nvrtcProgram done) { DestroyProgram(&done); }};
    for (const std::string& kernel : unit.kernels) check(AddNameExpression(program, kernel.c_str()));
    return owned;
  }

  std::string symbol_of(const Program& program, const std::string& kernel) const {
    const char* lowered = nullptr;
    check(GetLoweredName(program.get(), kernel.c_str(), &lowered));
    return lowered;
  }

  std::string fetch(const Program& program, decltype(&nvrtcGetPTXSize) get_size,
                    decltype(&nvrtcGetPTX) get) const {
    std::size_t size = 0;
    check(get_size(program.get(), &size));
    std::string bytes(size, '\0');
    if (size > 0) check(get(program.get(), bytes.data()));
    return bytes;
  }

 private:
  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail<CompileError>("NVRTC failed with {}", GetErrorString(result));
  }

  void* open() const {
    void* handle = ::dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail<Unavailable>("NVRTC could not be loaded: {}", ::dlerror());
    return handle;
  }

  template <class Function>
  Function symbol(const char* name) const {
    void* address = ::dlsym(handle_, name);
    if (address == nullptr) fail<Unavailable>("{} is not NVRTC: it has no {}", quote(path_.native()), name);
    return reinterpret_cast<Function>(address);
  }
};

const Nvrtc& Nvrtc::find(NvrtcNeeds needs) {
  static std::mutex mutex;
  static auto* const chosen = new std::map<NvrtcNeeds, std::unique_ptr<Nvrtc>>;
  const std::scoped_lock lock{mutex};
  std::unique_ptr<Nvrtc>& nvrtc = (*chosen)[needs];
  if (!nvrtc) nvrtc = choose(find_nvrtcs(), needs);
  return *nvrtc;
}

std::unique_ptr<Nvrtc> Nvrtc::choose(std::span<const fs::path> paths, NvrtcNeeds needs) {
  std::vector<std::string> faults;
  for (const fs::path& path : paths) {
    try {
      auto nvrtc = std::make_unique<Nvrtc>(path);
      nvrtc->require(needs);
      return nvrtc;
    } catch (const Unavailable& error) {
      faults.emplace_back(error.what());
    }
  }
  fail<Unavailable>(
      "{}. Install a CUDA toolkit or, for Python, nvidia-cuda-nvrtc{}; or set CUDA_HOME to a toolkit, or "
      "KJIT_NVRTC to the path of libnvrtc.so",
      faults.empty() ? "NVRTC (12.4 or newer) was not found" : join(faults, "; "),
      needs.driver_major == 12 ? "-cu12" : "");
}

Nvrtc::Nvrtc(fs::path path) : path_{std::move(path)}, build_id_{read_build_id(path_)} {
  const std::optional<Version> named = version_in_names(path_);
  version_ = named ? *named : Version{library().major, library().minor};
}

Nvrtc::~Nvrtc() = default;

const Nvrtc::Library& Nvrtc::library() const {
  const std::scoped_lock lock{loading_};
  if (!library_) library_ = std::make_unique<Library>(path_);
  return *library_;
}

void Nvrtc::require(NvrtcNeeds needs) const {
  const auto refuse = [&](std::string_view why) {
    fail<Unavailable>("{} is NVRTC {}, and {}", quote(path_.native()), version(), why);
  };
  if (needs.arch >= Arch::sm_100 && version_ < Version{12, 8})
    refuse(fmt::format("{} needs 12.8 or newer", to_string(needs.arch)));
  if (version_ < Version{12, 4}) refuse("kjit needs 12.4 or newer");
  if (needs.driver_major != 0 && version_.first > needs.driver_major)
    refuse(fmt::format("the driver is for CUDA {}", needs.driver_major));
}

std::string Nvrtc::version() const { return fmt::format("{}.{}", version_.first, version_.second); }

NvrtcOutput Nvrtc::compile(const Unit& unit) const {
  const Library& api = library();
  const std::string& name = unit.files[0].name;
  const Library::Program program = api.create_program(unit);

  std::vector<const char*> options;
  // NVRTC's own cache initialises the driver, which breaks children that are forked later.
  if (version_ >= Version{12, 9}) options.push_back("--no-cache");
  for (const std::string& option : unit.options) options.push_back(option.c_str());

  const nvrtcResult result =
      api.CompileProgram(program.get(), static_cast<int>(options.size()), options.data());
  std::string report = without_terminator(api.fetch(program, api.GetProgramLogSize, api.GetProgramLog));
  if (result != NVRTC_SUCCESS) {
    fail<CompileError>("{} does not compile for {} with NVRTC {} ({}):\n{}", name, to_string(unit.arch),
                       version(), api.GetErrorString(result), trim(report));
  }
  if (report.find("wgmma.mma_async instructions are serialized") != std::string::npos)
    log::warn("NVRTC {} serialises the wgmma instructions of {}, which makes it slower", version(),
              quote(name));
  std::string cubin = api.fetch(program, api.GetCUBINSize, api.GetCUBIN);
  if (cubin.empty()) fail<CompileError>("{}: its options make NVRTC stop before there is a cubin", name);
  NvrtcOutput output{std::move(cubin), without_terminator(api.fetch(program, api.GetPTXSize, api.GetPTX)),
                     std::move(report)};
  for (const std::string& kernel : unit.kernels) output.symbols[kernel] = api.symbol_of(program, kernel);
  return output;
}

}  // namespace kjit::jit
