#include "jit/nvrtc.hpp"

#include <dlfcn.h>
#include <nvrtc.h>

#include <memory>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/build_id.hpp"
#include "jit/toolkit.hpp"

namespace kjit::jit::nvrtc {
namespace {

class Library {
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
#undef KJIT_SYMBOL

  int major = 0;
  int minor = 0;

  Library() {
    check(Version(&major, &minor));
    if (!at_least(12, 4)) {
      fail<Unavailable>("{} is NVRTC {}.{}; kjit needs 12.4 or newer", path().native(), major, minor);
    }
    // NVRTC opens its builtins by name alone, which fails unless its folder is on the loader's path.
    const auto builtins = path().parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
    ::dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  }

  bool at_least(int wanted_major, int wanted_minor) const {
    return std::pair{major, minor} >= std::pair{wanted_major, wanted_minor};
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail<CompileError>("NVRTC failed with {}", GetErrorString(result));
  }

 private:
  static void* open() {
    void* handle = ::dlopen(path().c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail<Unavailable>("NVRTC could not be loaded: {}", ::dlerror());
    return handle;
  }

  template <class Function>
  Function symbol(const char* name) const {
    void* address = ::dlsym(handle_, name);
    if (address == nullptr) fail<Unavailable>("{} is not NVRTC: it has no {}", quote(path().native()), name);
    return reinterpret_cast<Function>(address);
  }
};

const Library& library() {
  static const Library instance;
  return instance;
}

struct DestroyProgram {
  void operator()(nvrtcProgram program) const { library().DestroyProgram(&program); }
};
using ProgramHandle = std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, DestroyProgram>;

ProgramHandle create_program(const Unit& unit) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const SourceFile& file : unit.files) {
    names.push_back(file.name.c_str());
    texts.push_back(file.text.c_str());
  }
  nvrtcProgram program = nullptr;
  library().check(library().CreateProgram(&program, texts[0], names[0], static_cast<int>(names.size() - 1),
                                          texts.data() + 1, names.data() + 1));
  return ProgramHandle{program};
}

std::string fetch(const ProgramHandle& program, decltype(&nvrtcGetPTXSize) get_size,
                  decltype(&nvrtcGetPTX) get) {
  std::size_t size = 0;
  library().check(get_size(program.get(), &size));
  std::string bytes(size, '\0');
  if (size > 0) library().check(get(program.get(), bytes.data()));
  return bytes;
}

std::string without_terminator(std::string text) {
  if (text.ends_with('\0')) text.pop_back();
  return text;
}

}  // namespace

const fs::path& path() {
  static const fs::path found = find_nvrtc();
  return found;
}

const std::string& build_id() {
  static const std::string id = read_build_id(path());
  return id;
}

std::string version() { return fmt::format("{}.{}", library().major, library().minor); }

NvrtcOutput compile(const Unit& unit) {
  const Library& api = library();
  const std::string& name = unit.files[0].name;
  const ProgramHandle program = create_program(unit);

  std::vector<const char*> options;
  // NVRTC's own cache initialises the driver, which breaks children that are forked later.
  if (api.at_least(12, 9)) options.push_back("--no-cache");
  for (const std::string& option : unit.options) options.push_back(option.c_str());

  const nvrtcResult result =
      api.CompileProgram(program.get(), static_cast<int>(options.size()), options.data());
  std::string log = without_terminator(fetch(program, api.GetProgramLogSize, api.GetProgramLog));
  if (result != NVRTC_SUCCESS) {
    fail<CompileError>("{} does not compile for {} with NVRTC {} ({}):\n{}", name, to_string(unit.arch),
                       version(), api.GetErrorString(result), trim(log));
  }
  std::string cubin = fetch(program, api.GetCUBINSize, api.GetCUBIN);
  if (cubin.empty()) fail<CompileError>("{}: its options make NVRTC stop before there is a cubin", name);
  return {std::move(cubin), without_terminator(fetch(program, api.GetPTXSize, api.GetPTX)), std::move(log)};
}

}  // namespace kjit::jit::nvrtc
