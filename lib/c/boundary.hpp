// What every function of the C interface does at its edge.
#pragma once

#include <kjit/kjit.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include <kjit/runtime/compiler.hpp>

#include "core/fail.hpp"

namespace kjit::c {

/// Of the exception that is being handled, whose message it keeps for kjit_last_error.
kjit_status status_of_exception() noexcept;

kjit_status guarded(const auto& body) noexcept {
  try {
    body();
    return KJIT_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class T>
T& need(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail("{} is null", name);
  return *pointer;
}

inline std::string_view need_text(const char* text, std::string_view name) { return &need(text, name); }

template <class T>
std::span<T> need_array(T* first, std::size_t count, std::string_view name) {
  constexpr std::size_t most = std::size_t{1} << 40U;
  if (count > most) fail("{}: {} is no count of an array", name, count);
  return {count == 0 ? first : &need(first, name), count};
}

/// Gives the caller what `make` returns, as a new handle.
template <class Handle>
kjit_status create(Handle** out, std::string_view name, const auto& make) noexcept {
  return guarded([&] {
    Handle*& place = need(out, name);
    place = new Handle{make()};
  });
}

/// The size that a caller's struct starts with.
std::size_t stated_size(const void* given, std::string_view name);

/// A caller's struct, of any release. Members that it lacks are 0, and those that this release lacks must be.
template <class Struct>
Struct read_struct(const Struct* given, std::string_view name) {
  const std::size_t size = stated_size(given, name);
  if (size == sizeof(Struct)) return *given;
  Struct own{};
  std::memcpy(&own, given, std::min(size, sizeof own));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (size > sizeof own && std::any_of(bytes + sizeof own, bytes + size, [](char byte) { return byte != 0; }))
    fail("{} sets a member that this release of kjit does not have", name);
  return own;
}

template <class Struct>
void for_each_struct(const Struct* first, std::size_t count, std::string_view name, const auto& visit) {
  const auto* next = reinterpret_cast<const char*>(need_array(first, count, name).data());
  for (std::size_t i = 0; i < count; ++i, next += first->struct_size)
    visit(read_struct(reinterpret_cast<const Struct*>(next), name));
}

/// Fills in as much of a caller's struct as both sides know. `make` runs once that is known to be possible.
template <class Struct>
void write_struct(Struct* out, std::string_view name, const auto& make) {
  const std::size_t size = stated_size(out, name);
  Struct own = make();
  own.struct_size = size;
  std::memset(out, 0, size);
  std::memcpy(out, &own, std::min(size, sizeof own));
}

/// A GPU, unless its compiler is for a target alone.
struct Place {
  Stream borrow(kjit_stream stream) const {
    if (!context)
      fail<Unavailable>("the compiler is for a target alone; to run anything, leave out its arch");
    return Stream::borrow(*context, stream);
  }

  std::optional<Context> context;
};

}  // namespace kjit::c

struct kjit_compiler {
  kjit::c::Place place;
  kjit::Compiler compiler;
};
