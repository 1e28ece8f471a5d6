// An asm statement must spell out its operands, and wgmma has one for each sum that a thread holds.
//
// KJIT_OPERANDS_<width> calls Sums(fragment, operand numbers from its own on) for each fragment but the
// first, whose numbers are 0 to 3. It then calls Next with the seven numbers that follow, which are the
// inputs'.
#pragma once

// clang-format off
#define KJIT_OPERANDS_8(Sums, Next) Next(1, 4, 5, 6, 7, 8, 9, 10)
#define KJIT_OPERANDS_16(Sums, Next) KJIT_OPERANDS_8(Sums, Sums) Next(2, 8, 9, 10, 11, 12, 13, 14)
#define KJIT_OPERANDS_24(Sums, Next) KJIT_OPERANDS_16(Sums, Sums) Next(3, 12, 13, 14, 15, 16, 17, 18)
#define KJIT_OPERANDS_32(Sums, Next) KJIT_OPERANDS_24(Sums, Sums) Next(4, 16, 17, 18, 19, 20, 21, 22)
#define KJIT_OPERANDS_40(Sums, Next) KJIT_OPERANDS_32(Sums, Sums) Next(5, 20, 21, 22, 23, 24, 25, 26)
#define KJIT_OPERANDS_48(Sums, Next) KJIT_OPERANDS_40(Sums, Sums) Next(6, 24, 25, 26, 27, 28, 29, 30)
#define KJIT_OPERANDS_56(Sums, Next) KJIT_OPERANDS_48(Sums, Sums) Next(7, 28, 29, 30, 31, 32, 33, 34)
#define KJIT_OPERANDS_64(Sums, Next) KJIT_OPERANDS_56(Sums, Sums) Next(8, 32, 33, 34, 35, 36, 37, 38)
#define KJIT_OPERANDS_72(Sums, Next) KJIT_OPERANDS_64(Sums, Sums) Next(9, 36, 37, 38, 39, 40, 41, 42)
#define KJIT_OPERANDS_80(Sums, Next) KJIT_OPERANDS_72(Sums, Sums) Next(10, 40, 41, 42, 43, 44, 45, 46)
#define KJIT_OPERANDS_88(Sums, Next) KJIT_OPERANDS_80(Sums, Sums) Next(11, 44, 45, 46, 47, 48, 49, 50)
#define KJIT_OPERANDS_96(Sums, Next) KJIT_OPERANDS_88(Sums, Sums) Next(12, 48, 49, 50, 51, 52, 53, 54)
#define KJIT_OPERANDS_104(Sums, Next) KJIT_OPERANDS_96(Sums, Sums) Next(13, 52, 53, 54, 55, 56, 57, 58)
#define KJIT_OPERANDS_112(Sums, Next) KJIT_OPERANDS_104(Sums, Sums) Next(14, 56, 57, 58, 59, 60, 61, 62)
#define KJIT_OPERANDS_120(Sums, Next) KJIT_OPERANDS_112(Sums, Sums) Next(15, 60, 61, 62, 63, 64, 65, 66)
#define KJIT_OPERANDS_128(Sums, Next) KJIT_OPERANDS_120(Sums, Sums) Next(16, 64, 65, 66, 67, 68, 69, 70)
#define KJIT_OPERANDS_136(Sums, Next) KJIT_OPERANDS_128(Sums, Sums) Next(17, 68, 69, 70, 71, 72, 73, 74)
#define KJIT_OPERANDS_144(Sums, Next) KJIT_OPERANDS_136(Sums, Sums) Next(18, 72, 73, 74, 75, 76, 77, 78)
#define KJIT_OPERANDS_152(Sums, Next) KJIT_OPERANDS_144(Sums, Sums) Next(19, 76, 77, 78, 79, 80, 81, 82)
#define KJIT_OPERANDS_160(Sums, Next) KJIT_OPERANDS_152(Sums, Sums) Next(20, 80, 81, 82, 83, 84, 85, 86)
#define KJIT_OPERANDS_168(Sums, Next) KJIT_OPERANDS_160(Sums, Sums) Next(21, 84, 85, 86, 87, 88, 89, 90)
#define KJIT_OPERANDS_176(Sums, Next) KJIT_OPERANDS_168(Sums, Sums) Next(22, 88, 89, 90, 91, 92, 93, 94)
#define KJIT_OPERANDS_184(Sums, Next) KJIT_OPERANDS_176(Sums, Sums) Next(23, 92, 93, 94, 95, 96, 97, 98)
#define KJIT_OPERANDS_192(Sums, Next) KJIT_OPERANDS_184(Sums, Sums) Next(24, 96, 97, 98, 99, 100, 101, 102)
#define KJIT_OPERANDS_200(Sums, Next) KJIT_OPERANDS_192(Sums, Sums) Next(25, 100, 101, 102, 103, 104, 105, 106)
#define KJIT_OPERANDS_208(Sums, Next) KJIT_OPERANDS_200(Sums, Sums) Next(26, 104, 105, 106, 107, 108, 109, 110)
#define KJIT_OPERANDS_216(Sums, Next) KJIT_OPERANDS_208(Sums, Sums) Next(27, 108, 109, 110, 111, 112, 113, 114)
#define KJIT_OPERANDS_224(Sums, Next) KJIT_OPERANDS_216(Sums, Sums) Next(28, 112, 113, 114, 115, 116, 117, 118)
#define KJIT_OPERANDS_232(Sums, Next) KJIT_OPERANDS_224(Sums, Sums) Next(29, 116, 117, 118, 119, 120, 121, 122)
#define KJIT_OPERANDS_240(Sums, Next) KJIT_OPERANDS_232(Sums, Sums) Next(30, 120, 121, 122, 123, 124, 125, 126)
#define KJIT_OPERANDS_248(Sums, Next) KJIT_OPERANDS_240(Sums, Sums) Next(31, 124, 125, 126, 127, 128, 129, 130)
#define KJIT_OPERANDS_256(Sums, Next) KJIT_OPERANDS_248(Sums, Sums) Next(32, 128, 129, 130, 131, 132, 133, 134)

#define KJIT_EACH_WIDTH(X) \
  X(8) X(16) X(24) X(32) X(40) X(48) X(56) X(64) X(72) X(80) X(88) \
  X(96) X(104) X(112) X(120) X(128) X(136) X(144) X(152) X(160) X(168) X(176) \
  X(184) X(192) X(200) X(208) X(216) X(224) X(232) X(240) X(248) X(256)
// clang-format on

#define KJIT_NO_OPERANDS(...)
#define KJIT_SUM_NAMES(fragment, a, b, c, d, ...) ", %" #a ", %" #b ", %" #c ", %" #d
// Not operator[], since thousands of calls to that take a tenth of a compile.
#define KJIT_FRAGMENT(kind, of) \
  kind((of).values[0]), kind((of).values[1]), kind((of).values[2]), kind((of).values[3])
#define KJIT_FLOAT_FRAGMENT(i) KJIT_FRAGMENT("+f", sums.values[i])
#define KJIT_FLOAT_SUMS(fragment, ...) , KJIT_FLOAT_FRAGMENT(fragment)
#define KJIT_INT_FRAGMENT(i) KJIT_FRAGMENT("+r", sums.values[i])
#define KJIT_INT_SUMS(fragment, ...) , KJIT_INT_FRAGMENT(fragment)
