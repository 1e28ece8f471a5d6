// The usual flags of `vllm serve` that kjit spells otherwise or does without, and what to tell their user.
#pragma once

#include <array>
#include <string_view>
#include <utility>

namespace kjit::cli {

inline constexpr auto vllm_flags = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"--model", "give MODEL with no flag"},
    {"--max-model-len", "kjit calls this --max-context"},
    {"--max-num-seqs", "kjit calls this --batch"},
    {"--max-num-batched-tokens", "kjit calls this --chunk"},
    {"--kv-cache-dtype", "kjit calls this --cache-dtype"},
    {"--kv-cache-memory-bytes,--num-gpu-blocks-override", "give --cache-tokens or --gpu-memory-utilization"},
    {"--kv-offloading-size,--swap-space", "give --host-cache"},
    {"--no-enable-prefix-caching", "kjit calls this --no-prefix-reuse"},
    {"--enable-prompt-tokens-details", "kjit calls this --report-cached-tokens"},
    {"--speculative-config", "give --drafts, and any --draft-model"},
    {"--tensor-parallel-size,--tp,-t", "run it as torchrun --nproc-per-node N -m kjit serve"},
    {"--quantization,-q",
     "leave it out: config.json says how a model is quantised, and kjit quantize makes one"},
    {"--enable-auto-tool-choice,--tool-call-parser,--reasoning-parser",
     "leave it out: kjit finds the dialect from the chat template, which --chat-template can replace"},
    {"--enable-prefix-caching,--enable-chunked-prefill", "leave it out: kjit does this by default"},
    {"--enforce-eager",
     "leave it out: kjit records graphs only as it needs them, and --engine chooses how it runs"},
    {"--dtype", "leave it out: kjit computes in bf16"},
    {"--trust-remote-code", "leave it out: kjit runs no code from a checkpoint"},
    {"--seed", "leave it out: a request has its own seed, and --batch-invariant makes its answer repeat"},
    {"--download-dir", "set HF_HUB_CACHE"},
});

}  // namespace kjit::cli
