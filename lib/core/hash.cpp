#include "core/hash.hpp"

#include <openssl/evp.h>

#include <array>
#include <cstdint>

#include "core/fail.hpp"

namespace kjit {
namespace {

void check(int status) {
  if (status != 1) fail<Error>("OpenSSL could not compute a hash");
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

std::string checksum(std::string_view bytes) {
  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> context{EVP_CIPHER_CTX_new(),
                                                                           EVP_CIPHER_CTX_free};
  constexpr std::array<unsigned char, 16> zeros{};
  check(context ? EVP_EncryptInit_ex(context.get(), EVP_aes_128_gcm(), nullptr, zeros.data(), zeros.data())
                : 0);
  int length = 0;
  constexpr std::size_t most = 1U << 30U;  // OpenSSL counts in int
  for (std::size_t at = 0; at < bytes.size(); at += most) {
    const std::string_view part = bytes.substr(at, most);
    check(EVP_EncryptUpdate(context.get(), nullptr, &length,
                            reinterpret_cast<const unsigned char*>(part.data()),
                            static_cast<int>(part.size())));
  }
  std::array<char, 16> tag{};
  check(EVP_EncryptFinal_ex(context.get(), nullptr, &length));
  check(EVP_CIPHER_CTX_ctrl(context.get(), EVP_CTRL_GCM_GET_TAG, tag.size(), tag.data()));
  return to_hex({tag.data(), tag.size()});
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
