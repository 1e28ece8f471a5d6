#pragma once

#include <kjit/runtime/compiler.hpp>

#include "ops/problem.hpp"
#include "ops/snippets.hpp"

namespace kjit::registry {

/// Runs the snippets of an op's Config in a kernel that does nothing else, and is compiled on its first use.
ops::RunSnippet plain_runner(const Compiler& compiler, Config config, const ops::InputBinder& binder,
                             NamedInputs inputs, const Stream& stream);

}  // namespace kjit::registry
