#pragma once

// The library is built with hidden visibility; only what carries this mark can be linked against.
#define KJIT_API __attribute__((visibility("default")))

namespace kjit::detail {
struct Access;  // how kjit's own code reaches inside its handles
}
