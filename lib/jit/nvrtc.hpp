#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "core/files.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {

struct NvrtcOutput {
  std::string cubin;
  std::string ptx;
  std::string log;
  std::map<std::string, std::string> symbols{};  // of the unit's kernels
};

/// What decides whether an NVRTC will do.
struct NvrtcNeeds {
  auto operator<=>(const NvrtcNeeds&) const = default;

  Arch arch = Arch::sm_80;
  int driver_major = 0;  // of the CUDA that will load the cubins; 0 if that is unknown
};

/// One libnvrtc. It is loaded only when something must be compiled.
class Nvrtc {
 public:
  /// The first on this machine that will do, kept to the end of the process. Throws Unavailable.
  static const Nvrtc& find(NvrtcNeeds needs);

  /// The first of these that will do. Throws Unavailable, with what is wrong with each.
  static std::unique_ptr<Nvrtc> choose(std::span<const fs::path> paths, NvrtcNeeds needs);

  explicit Nvrtc(fs::path path);
  ~Nvrtc();

  const fs::path& path() const { return path_; }
  const std::string& build_id() const { return build_id_; }

  /// "major.minor"
  std::string version() const;

  NvrtcOutput compile(const Unit& unit) const;

 private:
  class Library;

  const Library& library() const;
  void require(NvrtcNeeds needs) const;

  fs::path path_;
  std::string build_id_;
  mutable std::mutex loading_;
  mutable std::unique_ptr<Library> library_;
  std::pair<int, int> version_;
};

}  // namespace kjit::jit
