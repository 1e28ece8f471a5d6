#include "registry/timing.hpp"

#include <algorithm>

#include <kjit/runtime/event.hpp>
#include <kjit/runtime/graph.hpp>

#include "core/math.hpp"
#include "core/stopwatch.hpp"
#include "jit/embedded.hpp"
#include "registry/operands.hpp"
#include "runtime/kernel_chain.hpp"

namespace kjit::registry {
namespace {

constexpr double rotated_bytes = 400e6;
constexpr std::size_t least_calls = 16;
constexpr int replays = 7;

/// The median time of one of a graph's `calls`.
double time_graph(const Context& context, const Stream& stream, const Graph& graph, std::size_t calls) {
  graph.launch(stream);

  const Event start{context};
  const Event end{context};
  std::vector<double> times;
  for (int replay = 0; replay < replays; ++replay) {
    start.record(stream);
    graph.launch(stream);
    end.record(stream);
    times.push_back(end.microseconds_since(start) / static_cast<double>(calls));
  }
  return median(times);
}

/// The median time of `call(i)`, from a graph that holds it for each i below `count`.
double time_in_graph(const Context& context, const Stream& stream, std::size_t count,
                     const std::function<void(std::size_t)>& call) {
  const std::size_t calls = round_up(least_calls, count);
  const Graph graph = detail::KernelChain::record(stream, [&] {
    for (std::size_t i = 0; i < calls; ++i) call(i % count);
  });
  return time_graph(context, stream, graph, calls);
}

/// An input of any size from a bounded amount of host work: its first elements, over and over.
void fill_repeating(const Stream& stream, Buffer<std::byte>& buffer, const ops::Operand& operand,
                    std::uint64_t seed) {
  constexpr std::int64_t block_elements = 15 << 18;  // whole threads of packed weights, of 3 to 8 words
  const std::size_t element_bytes = size_of(operand.dtype);
  const auto values = generate(operand, seed, std::min(operand.shape.elements(), block_elements));
  std::vector<std::byte> block(values.size() * element_bytes);
  for (std::size_t i = 0; i < values.size(); ++i)
    ops::write_element(operand.dtype, values[i], &block[i * element_bytes]);

  stream.copy(buffer.data(), block.data(), block.size());
  for (std::size_t filled = block.size(); filled < buffer.bytes(); filled *= 2) {
    stream.copy(buffer.data() + filled, buffer.data(), std::min(filled, buffer.bytes() - filled));
  }
}

}  // namespace

Workload::Workload(const Context& context, const ops::Problem& problem)
    : context_{context}, stream_{context}, work_{problem.work}, scalars_{problem.scalars} {
  const auto copies =
      static_cast<std::size_t>(std::clamp(rotated_bytes / std::max(work_.bytes, 1.0) + 1, 2.0, 256.0));
  for (std::size_t copy = 0; copy < copies; ++copy) {
    std::map<std::string, TensorView> views;
    for (std::size_t i = 0; i < problem.operands.size(); ++i) {
      const ops::Operand& operand = problem.operands[i];
      auto buffer =
          context.pool().allocate<std::byte>(stream_, {operand.shape.elements(), size_of(operand.dtype)});
      if (operand.generate && copy == 0) fill_repeating(stream_, buffer, operand, i);
      if (operand.generate && copy > 0) stream_.copy(buffer.data(), buffers_[i].data(), buffer.bytes());
      views[operand.name] = {buffer.data(), operand.dtype, context.device().ordinal, operand.shape};
      buffers_.push_back(std::move(buffer));
    }
    copies_.push_back(std::move(views));
  }
}

double Workload::microseconds(const AnyOp& op) const {
  const std::size_t workspace_bytes = op.workspace_bytes(arguments_for(op, copies_[0], scalars_));
  auto workspace = context_.pool().allocate<std::uint8_t>(stream_, workspace_bytes);
  return time_in_graph(context_, stream_, copies_.size(), [&](std::size_t copy) {
    auto views = copies_[copy];
    views["workspace"] = workspace;
    op.execute(stream_, arguments_for(op, views, scalars_));
  });
}

double Workload::microseconds(const Launcher& launch) const {
  launch(stream_, copies_[0]);  // which may compile
  const std::size_t calls = round_up(least_calls, copies_.size());
  const Graph graph = Graph::capture(stream_, [&] {
    for (std::size_t i = 0; i < calls; ++i) launch(stream_, copies_[i % copies_.size()]);
  });
  return time_graph(context_, stream_, graph, calls);
}

double time_captured(const Context& context, const Stream& stream, const std::function<void()>& work) {
  const Graph graph = Graph::capture(stream, [&] {
    for (std::size_t i = 0; i < least_calls; ++i) work();
  });
  return time_graph(context, stream, graph, least_calls);
}

double measure_bandwidth(const Context& context, const Compiler& compiler) {
  constexpr int chunks_per_thread = 4;
  constexpr int threads = 256;
  constexpr std::size_t block_bytes = std::size_t{16} * chunks_per_thread * threads;
  const Program program =
      jit::embedded_program("kjit/probes/read.cuh", Config{}.set("chunks_per_thread", chunks_per_thread));
  const Kernel read = compiler.compile(program).kernel("read");

  const Stream stream{context};
  const std::size_t blocks = std::min(std::size_t{2} << 30U, context.device().memory_bytes / 8) / block_bytes;
  auto data = context.pool().allocate<std::byte>(stream, {blocks, block_bytes});
  fill_repeating(stream, data, {"data", DType::bf16, {data.bytes() / 2}, ops::activation}, 0);
  const double microseconds = time_in_graph(context, stream, 1, [&](std::size_t /*call*/) {
    read.launch(stream, {.grid = static_cast<std::int64_t>(blocks), .block = threads}, data.data(),
                data.data());
  });
  return static_cast<double>(data.bytes()) / microseconds * 1e6;
}

}  // namespace kjit::registry
