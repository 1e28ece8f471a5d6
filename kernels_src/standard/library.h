// What a kernel can use of <cstdio>, <cstdlib> and <cstring>. NVRTC has it, but not in std.
#pragma once

#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1

namespace std {
using ::abs, ::labs, ::llabs, ::malloc, ::free, ::memcpy, ::memset, ::printf, ::size_t;
}  // namespace std
