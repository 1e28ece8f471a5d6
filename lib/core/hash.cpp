#include "core/hash.hpp"

#include <openssl/evp.h>

#include <array>
#include <cstdint>

#include "core/fail.hpp"

namespace kjit {
namespace {

void check(int status) {
  if (status != 1) fail<Error>("OpenSSL could not compute SHA-256");
}

}  // namespace

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string hex;
  for (const char c : bytes) {
    const auto byte = static_cast<unsigned char>(c);
    hex += digits[byte / 16];
    hex += digits[byte % 16];
  }
  return hex;
}

Hasher::Hasher() : context_{EVP_MD_CTX_new(), EVP_MD_CTX_free} {
  check(context_ ? EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) : 0);
}

Hasher& Hasher::add(std::string_view part) {
  const std::uint64_t length = part.size();
  check(EVP_DigestUpdate(context_.get(), &length, sizeof length));
  check(EVP_DigestUpdate(context_.get(), part.data(), part.size()));
  return *this;
}

std::string Hasher::hex() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  check(EVP_DigestFinal_ex(context_.get(), digest.data(), &length));
  return to_hex({reinterpret_cast<const char*>(digest.data()), length});
}

}  // namespace kjit
