// The caller's own tensors, for both the host compiler and NVRTC.
#pragma once

namespace kjit::device {

enum : int { max_snippet_inputs = 16 };

/// A dense tensor.
struct SnippetInput {
  const void* data;
  long long last;    // the index of its last element
  int narrow_last;   // the same, as far as an int reaches
  int last_axes[3];  // their sizes, the innermost first
};

struct SnippetInputs {
  SnippetInput of[max_snippet_inputs];
};

}  // namespace kjit::device
