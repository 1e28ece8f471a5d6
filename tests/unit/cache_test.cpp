#include <sys/resource.h>

#include <csignal>
#include <list>
#include <thread>

#include "jit/disk_cache.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

using namespace std::chrono_literals;

struct Cache {
  /// With a new Compiler each time, as a new process has.
  Binary compile(int value = 0) const {
    return Compiler{Arch::sm_90a, {.cache_dir = folder, .cache_bytes = limit}}
        .compile(tiny_program(value))
        .binary();
  }

  fs::path file_of(const Binary& binary) const { return jit::DiskCache{folder, limit}.path_of(binary.key()); }

  bool has_lock_file() const {
    std::error_code absent;
    return std::any_of(fs::directory_iterator{folder, absent}, {},
                       [](auto& file) { return file.path().extension() == ".lock"; });
  }

  TempDir root;
  fs::path folder = root / "cache";
  std::uint64_t limit = 1U << 30U;
  ScopedVariable for_children{"KJIT_CACHE_DIR", folder};
};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE_FIXTURE(Cache, "a program comes from NVRTC and then from memory or disk") {
  const Compiler compiler{Arch::sm_90a, {.cache_dir = folder}};
  const Binary first = compiler.compile(tiny_program()).binary();
  CHECK(first.origin() == Origin::nvrtc);
  CHECK(compiler.compile(tiny_program()).binary().origin() == Origin::memory);

  const Binary again = compile();
  CHECK(again.origin() == Origin::disk);
  CHECK(again.cubin() == first.cubin());
  CHECK(again.ptx() == first.ptx());
  CHECK(again.source() == first.source());
  CHECK(again.log() == first.log());
  CHECK(again.kernels()[0].registers == first.kernels()[0].registers);
  CHECK(fs::status(folder).permissions() == fs::perms::owner_all);
}

TEST_CASE_FIXTURE(Cache, "a truncated or altered entry is rebuilt") {
  const Binary first = compile();
  const std::string whole = read_text(file_of(first));
  Random random{1};
  for (int trial = 0; trial < 10; ++trial) {
    std::string damaged = whole;
    const auto at =
        static_cast<std::size_t>(random.between(0, trial < 4 ? 100 : static_cast<int>(whole.size()) - 1));
    trial % 2 == 0 ? damaged.resize(at) : static_cast<void>(damaged[at] ^= 1);
    write_file_atomically(file_of(first), damaged);

    const CapturedLog log;
    CHECK(compile().origin() == Origin::nvrtc);
    CHECK_CONTAINS(log.text, "rebuilding");
    CHECK(compile().cubin() == first.cubin());
  }
}

TEST_CASE_FIXTURE(Cache, "an entry under another's name is not trusted") {
  fs::copy_file(file_of(compile(1)), file_of(compile(2)), fs::copy_options::overwrite_existing);
  const CapturedLog log;
  CHECK(compile(2).origin() == Origin::nvrtc);
}

TEST_CASE_FIXTURE(Cache, "the least recently used entry is evicted and other files stay") {
  const fs::path bystander = root.write("cache/notes.kjit", std::string(100000, 'x'));
  const fs::path first = file_of(compile(1));
  const fs::path second = file_of(compile(2));
  fs::last_write_time(first, fs::file_time_type::clock::now() - 2h);
  fs::last_write_time(second, fs::file_time_type::clock::now() - 1h);
  limit = fs::file_size(first) * 5 / 2;

  compile(1);
  CHECK(fs::exists(file_of(compile(3))));
  CHECK(fs::exists(first));
  CHECK_FALSE(fs::exists(second));
  CHECK(fs::exists(bystander));
}

TEST_CASE_FIXTURE(Cache, "a read-only cache gives a warning") {
  folder = "/proc/sys";  // which not even root can add to
  const CapturedLog log;
  CHECK_FALSE(compile().cubin().empty());
  CHECK(occurrences(log.text, "memory only") == 1);
}

TEST_CASE_FIXTURE(Cache, "a full cache gives a warning and leaves nothing behind") {
  const CapturedLog log;
  rlimit before{};
  ::getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tiny{100, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &tiny);
  const std::string error = message_of<Error>([&] { compile(); });
  ::setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);

  CHECK(error == "nothing was thrown");
  CHECK_CONTAINS(log.text, "memory only");
  CHECK(fs::is_empty(folder));
}

TEST_CASE_FIXTURE(Cache, "eight cold processes compile each key once") {
  const fs::path specs =
      root.write("specs.json", R"([{"op": "rms_norm", "hidden": 64}, {"op": "rms_norm", "hidden": 96},
                                                      {"op": "rope", "heads": 2, "head_dim": 8}])");
  std::list<Process> processes;
  for (int i = 0; i < 8; ++i) {
    processes.emplace_back(std::vector<std::string>{build_dir() / "kjit", "compile", specs, "--arch", "90"});
  }
  std::string output;
  for (Process& process : processes) {
    const ProcessResult result = process.wait();
    CHECK(result.status == 0);
    output += result.output;
  }
  CHECK(occurrences(output, " compiled ") == 3);
  CHECK(occurrences(output, " cached ") == 21);
}

TEST_CASE_FIXTURE(Cache, "a process killed mid-compile blocks no one") {
  const fs::path spec = root.write("spec.json", R"({"op": "rms_norm", "hidden": 32768, "residual": true})");
  {
    const Process victim{{build_dir() / "kjit", "compile", spec, "--arch", "90"}};
    for (int wait = 0; wait < 20000 && !has_lock_file(); ++wait) std::this_thread::sleep_for(1ms);
    std::this_thread::sleep_for(10ms);
  }
  REQUIRE(has_lock_file());
  const auto start = std::chrono::steady_clock::now();
  CHECK_CONTAINS(run_kjit({"compile", spec, "--arch", "90"}).output, " compiled ");
  CHECK(std::chrono::steady_clock::now() - start < 30s);
}

TEST_CASE_FIXTURE(Cache, "a disk hit does not load NVRTC even from a moved install") {
  const fs::path spec = root.write("spec.json", R"({"op": "rms_norm", "hidden": 64})");
  fs::copy_file(build_dir() / "kjit", root / "moved");
  const ScopedVariable trace{"LD_DEBUG", "files"};
  CHECK_CONTAINS(run_kjit({"compile", spec, "--arch", "90"}).errors, "libnvrtc");

  const ProcessResult hit = Process{{root / "moved", "compile", spec, "--arch", "90"}}.wait();
  CHECK_CONTAINS(hit.output, " cached ");
  CHECK(occurrences(hit.errors, "libnvrtc") == 0);
  CHECK(occurrences(hit.errors, "libcuda") == 0);
}

TEST_SUITE_END();

}  // namespace kjit::test
