#pragma once

namespace kjit::device {

/// In a page of a model's cache. Prefill's tile of keys then lies in one page.
enum : int { page_tokens = 128 };

}  // namespace kjit::device
