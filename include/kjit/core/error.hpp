#pragma once

#include <stdexcept>
#include <string>

#include <kjit/core/export.hpp>

namespace kjit {

/// Everything kjit throws derives from this.
class KJIT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A spec, tensor, launch or file that the caller must correct. Nothing was launched.
class KJIT_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// NVRTC refused the source. The message holds its log, with file names and lines.
class KJIT_API CompileError : public Error {
 public:
  using Error::Error;
};

/// The driver, a GPU, NVRTC or the disassembler is not there. The message gives the remedy.
class KJIT_API Unavailable : public Error {
 public:
  using Error::Error;
};

/// A driver call failed.
class KJIT_API DriverError : public Error {
 public:
  DriverError(int code, const std::string& message) : Error{message}, code_{code} {}

  /// The driver's CUresult.
  int code() const noexcept { return code_; }

 private:
  int code_;
};

/// An allocation did not fit. The context stays usable.
class KJIT_API OutOfMemory : public DriverError {
 public:
  using DriverError::DriverError;
};

}  // namespace kjit
