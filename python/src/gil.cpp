#include "gil.hpp"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <thread>

namespace kjit::python {
namespace {

using namespace std::chrono_literals;

std::atomic<int> released_calls = 0;
std::atomic<pid_t> exiting_thread = 0;

bool must_leave() { return exiting_thread != 0 && exiting_thread != ::gettid(); }

void end_other_calls() {
  exiting_thread = ::gettid();
  const nb::gil_scoped_release released;
  while (released_calls > 0) std::this_thread::sleep_for(1ms);
}

void raise_interrupt(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    if (PyErr_Occurred() == nullptr)
      PyErr_SetNone(PyExc_SystemExit);  // or else a signal's handler has raised
  }
}

}  // namespace

ReleasedGil::ReleasedGil() { release(); }

ReleasedGil::~ReleasedGil() {
  if (thread_ != nullptr) acquire();
}

void ReleasedGil::release() {
  if (must_leave()) throw Interrupted{};
  ++released_calls;
  thread_ = PyEval_SaveThread();
}

void ReleasedGil::acquire() {
  PyEval_RestoreThread(std::exchange(thread_, nullptr));
  --released_calls;
}

void ReleasedGil::hold_for(const std::function<void()>& code) {
  acquire();
  try {
    code();
  } catch (const abi::__forced_unwind&) {
    while (true) ::pause();  // as Python itself does from 3.14 on
  } catch (...) {
    release();
    throw;
  }
  release();
}

bool Interruptible::wanted() {
  if (stopped_ || must_leave()) return true;
  // Only the main thread hears signals, and another may keep it waiting for the GIL.
  const auto now = std::chrono::steady_clock::now();
  if (now - last_look_ < 100ms) return false;
  last_look_ = now;
  if (::gettid() == ::getpid()) hold_for([&] { stopped_ = PyErr_CheckSignals() != 0; });
  return stopped_;
}

void prepare_for_exit() {
  nb::register_exception_translator(raise_interrupt);
  ::pthread_atfork(nullptr, nullptr, [] { released_calls = 0; });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(end_other_calls));
}

}  // namespace kjit::python
