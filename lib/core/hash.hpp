#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace kjit {

std::string to_hex(std::string_view bytes);

/// 32 hex digits that tell damaged bytes from whole ones: AES-128-GMAC with a key and nonce of zeros, which
/// is many times faster than SHA-256. It is no defence against forgery.
std::string checksum(std::string_view bytes);

/// SHA-256 over a sequence of parts. Each part's length is hashed too, so "ab", "c" differs from "a", "bc".
class Hasher {
 public:
  Hasher();

  Hasher& add(std::string_view part);

  /// 64 hex digits. Ends the hasher's use.
  std::string hex();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace kjit
