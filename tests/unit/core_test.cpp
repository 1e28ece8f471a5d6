#include <atomic>
#include <bit>

#include "core/hash.hpp"
#include "core/json.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "support/support.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("unit");

TEST_CASE_TEMPLATE("16-bit floats round to nearest and ties to even", T, bf16, f16) {
  const auto value_of = [](unsigned bits) -> double {
    return static_cast<float>(std::bit_cast<T>(static_cast<std::uint16_t>(bits)));
  };
  int wrong = 0;
  for (unsigned bits = 0; std::isfinite(value_of(bits + 1)); ++bits) {
    const double middle = (value_of(bits) + value_of(bits + 1)) / 2;
    wrong += T{-value_of(bits)}.bits != (bits | 0x8000U);
    wrong += T{middle}.bits != bits + bits % 2;
    wrong += T{std::nextafter(middle, 0.0)}.bits != bits;
    wrong += T{std::nextafter(middle, HUGE_VAL)}.bits != bits + 1;
  }
  CHECK(wrong == 0);
  CHECK(T{1.0}.bits == (std::same_as<T, bf16> ? 0x3f80 : 0x3c00));
  CHECK(std::isinf(static_cast<float>(T{1e300})));
  CHECK(std::isnan(static_cast<float>(T{NAN})));
}

TEST_CASE("e4m3 round-trips and rounds to even and saturates") {
  for (unsigned bits = 0; bits < 0x7f; ++bits) {
    CHECK(e4m3{-static_cast<float>(std::bit_cast<e4m3>(static_cast<std::uint8_t>(bits)))}.bits ==
          (bits | 0x80U));
  }
  CHECK(e4m3{1.0}.bits == 0x38);
  CHECK(e4m3{0x1p-9}.bits == 1);
  CHECK(static_cast<float>(e4m3{17.0}) == 16);
  CHECK(static_cast<float>(e4m3{19.0}) == 20);
  CHECK(static_cast<float>(e4m3{1e9}) == 448);
  CHECK(std::isnan(static_cast<float>(e4m3{NAN})));
}

TEST_CASE("views slice and reshape without copying") {
  std::vector<float> data(24);
  const TensorView view{data.data(), DType::f32, host_device, {2, 3, 4}};
  CHECK(view.strides == Dims{12, 4, 1});

  const TensorView part = view.slice(1, 1, 3);
  CHECK(part.data == &data[4]);
  CHECK(part.shape == Dims{2, 2, 4});
  CHECK(part.reshape({2, 8}).strides == Dims{12, 1});
  CHECK_THROWS_AS(part.reshape({4, 4}), InvalidArgument);
  CHECK(view.transpose(0, 1).strides == Dims{4, 12, 1});
  CHECK_THROWS_AS(view.slice(1, 2, 4), InvalidArgument);
  CHECK_THROWS_AS(Dims(1LL << 40, 1LL << 40).elements(), InvalidArgument);
}

TEST_CASE("targets and sizes are read as people type them") {
  for (const char* text : {"sm_90a", "SM_90", "90", "9.0"}) CHECK(parse_arch(text) == Arch::sm_90a);
  CHECK_ERROR(InvalidArgument, "sm_120", parse_arch("sm_75"));
  CHECK(parse_count("1e4") == 10000);
  CHECK(parse_bytes("2 GiB") == 2ULL << 30U);
  CHECK(parse_bytes("512m") == 512U << 20U);
  CHECK_THROWS_AS(parse_count("1.5"), InvalidArgument);
  CHECK_THROWS_AS(parse_bytes("-1"), InvalidArgument);
}

TEST_CASE("a user's text cannot break a message's line") {
  CHECK(quote("a\nb\x1b").find_first_of("\n\x1b") == std::string::npos);
  CHECK(quote(std::string(100000, 'x')).size() < 1000);
}

TEST_CASE("JSON round-trips and refuses what is ambiguous or too deep") {
  const std::string text = R"({"a":[1,2.5,true,null],"b":"c"})";
  CHECK(Json::parse(text).dump() == text);
  CHECK(Json::parse("\xEF\xBB\xBF{\"a\":\r\n1e4}").at("a").integer() == 10000);
  CHECK_ERROR(InvalidArgument, "twice", Json::parse(R"({"a":1,"a":2})"));
  CHECK_ERROR(InvalidArgument, "nested", Json::parse(std::string(100000, '[')));
  CHECK_ERROR(InvalidArgument, "line 2", Json::parse("{\n,}"));
}

TEST_CASE("a hash tells where its parts end") {
  CHECK(Hasher{}.add("ab").add("c").hex() != Hasher{}.add("a").add("bc").hex());
}

TEST_CASE("parallel_for runs every call and rethrows the first failure") {
  std::atomic<int> calls = 0;
  const auto body = [&](std::size_t index) {
    ++calls;
    if (index >= 40) throw Error{std::to_string(index)};
  };
  CHECK_ERROR(Error, "40", parallel_for(100, body));
  CHECK(calls == 100);
}

TEST_SUITE_END();

}  // namespace kjit::test
