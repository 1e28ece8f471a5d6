// All of kjit's API.
#pragma once

#include <kjit/core/error.hpp>
#include <kjit/core/version.hpp>
#include <kjit/ops/decode_attention.hpp>
#include <kjit/ops/gram.hpp>
#include <kjit/ops/gram_accumulator.hpp>
#include <kjit/ops/linear.hpp>
#include <kjit/ops/merge_attention.hpp>
#include <kjit/ops/packed_weights.hpp>
#include <kjit/ops/qkv_postprocess.hpp>
#include <kjit/ops/quant_linear.hpp>
#include <kjit/ops/rms_norm.hpp>
#include <kjit/ops/rope.hpp>
#include <kjit/ops/rope_scaling.hpp>
#include <kjit/quant/gptq.hpp>
#include <kjit/registry/bundle.hpp>
#include <kjit/registry/tune.hpp>
#include <kjit/runtime/compiler.hpp>
#include <kjit/runtime/context.hpp>
#include <kjit/runtime/event.hpp>
#include <kjit/runtime/graph.hpp>
