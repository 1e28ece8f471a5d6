#include "c/boundary.hpp"

#include <kjit/core/version.hpp>

namespace kjit::c {
namespace {

thread_local std::string last_message;

kjit_status note(kjit_status status, const char* message) noexcept {
  try {
    last_message = message;
  } catch (const std::bad_alloc&) {
    last_message = "out of memory";  // short enough to need none
  }
  return status;
}

}  // namespace

kjit_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const InvalidArgument& error) {
    return note(KJIT_INVALID_ARGUMENT, error.what());
  } catch (const CompileError& error) {
    return note(KJIT_COMPILE_ERROR, error.what());
  } catch (const Unavailable& error) {
    return note(KJIT_UNAVAILABLE, error.what());
  } catch (const OutOfMemory& error) {
    return note(KJIT_OUT_OF_MEMORY, error.what());
  } catch (const DriverError& error) {
    return note(KJIT_DRIVER_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return note(KJIT_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return note(KJIT_ERROR, error.what());
  } catch (...) {
    return note(KJIT_ERROR, "an exception of an unknown type");
  }
}

std::size_t stated_size(const void* given, std::string_view name) {
  constexpr std::size_t largest = 4096;
  const std::size_t size = need(static_cast<const std::size_t*>(given), name);
  if (size < sizeof size || size > largest || size % sizeof size != 0)
    fail("{}: its struct_size must be its sizeof, got {}", name, size);
  return size;
}

}  // namespace kjit::c

const char* kjit_last_error() { return kjit::c::last_message.c_str(); }
const char* kjit_version() { return kjit::version().data(); }
