// Leaving and re-entering Python. An interpreter that exits kills any thread that asks for the GIL, which C++
// frames do not survive, and then destroys the libraries that a thread may still be in. So calls without the
// GIL are counted, and end with SystemExit before that.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>

#include "core/interrupt.hpp"

namespace kjit::python {

namespace nb = nanobind;

class ReleasedGil {
 public:
  ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();

  /// Runs Python code in between, which does not hold up the exit.
  void hold_for(const std::function<void()>& code);

 private:
  void release();
  void acquire();

  PyThreadState* thread_ = nullptr;
};

/// For a call that may be stopped, by a signal's handler or by the exit, wherever it checks for that.
class Interruptible : public ReleasedGil {
  bool wanted();

  bool stopped_ = false;
  std::chrono::steady_clock::time_point last_look_ = std::chrono::steady_clock::now();
  InterruptScope scope_{[this] { return wanted(); }};
};

using WithoutGil = nb::call_guard<ReleasedGil>;

template <class Work>
auto without_gil(const Work& work) {
  const ReleasedGil released;
  return work();
}

void prepare_for_exit();

}  // namespace kjit::python
