// Structured output by llguidance's C interface, which its Python package's library has too. A mask then
// needs no GIL.
#pragma once

#include <memory>
#include <string>

#include <kjit/models/sampling.hpp>

namespace kjit::python {

struct Llguidance;

/// One reply's way through a grammar. A copy goes on by itself.
class Matcher {
 public:
  Matcher(std::shared_ptr<const Llguidance> library, void* handle);
  Matcher(const Matcher& other);
  Matcher(Matcher&& other) noexcept = default;

  /// As a TokenMask. Throws InvalidArgument once the grammar has passed a limit.
  void operator()(std::optional<int> latest, std::span<std::uint32_t> allowed) const;

  std::size_t words() const;

 private:
  std::shared_ptr<const Llguidance> library_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

}  // namespace kjit::python
