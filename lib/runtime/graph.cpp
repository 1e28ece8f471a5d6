#include <kjit/runtime/graph.hpp>

#include <cstring>

#include "core/fail.hpp"
#include "runtime/kernel_chain.hpp"

namespace kjit {

struct detail::GraphState {
  explicit GraphState(const SharedContext& context) : executable{context} {}

  Allocations::Owners buffers;
  Resource<CUgraphExec, &driver::Api::GraphExecDestroy> executable;
};

namespace {

using Addresses = std::vector<std::uintptr_t>;

/// Every aligned word of a kernel's arguments, since pointers may sit inside structs.
void add_kernel_words(detail::ContextState& context, CUgraphNode node, Addresses& addresses) {
  CUDA_KERNEL_NODE_PARAMS launch{};
  const CUresult result = context.enter()->GraphKernelNodeGetParams.unchecked(node, &launch);
  if (result != CUDA_SUCCESS || launch.kernelParams == nullptr) return;
  void* const* parameter = launch.kernelParams;
  for (const std::size_t size : context.parameter_sizes(launch.func)) {
    for (std::size_t at = 0; at + sizeof(std::uintptr_t) <= size; at += sizeof(std::uintptr_t)) {
      std::memcpy(&addresses.emplace_back(), static_cast<const std::byte*>(*parameter) + at,
                  sizeof(std::uintptr_t));
    }
    ++parameter;
  }
}

/// All that could be an address in the graph. A value that only looks like one just keeps a buffer longer.
Addresses addresses_in(detail::ContextState& context, CUgraph graph) {
  const driver::Api& cuda = driver::api();
  std::size_t count = 0;
  cuda.GraphGetNodes(graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) cuda.GraphGetNodes(graph, nodes.data(), &count);

  Addresses addresses;
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type{};
    cuda.GraphNodeGetType(node, &type);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
      add_kernel_words(context, node, addresses);
    } else if (CUDA_MEMCPY3D copy{}; type == CU_GRAPH_NODE_TYPE_MEMCPY) {
      cuda.GraphMemcpyNodeGetParams(node, &copy);
      addresses.insert(addresses.end(),
                       {copy.srcDevice, copy.dstDevice, driver::to_device_pointer(copy.srcHost),
                        driver::to_device_pointer(copy.dstHost)});
    } else if (CUDA_MEMSET_NODE_PARAMS fill{}; type == CU_GRAPH_NODE_TYPE_MEMSET) {
      cuda.GraphMemsetNodeGetParams(node, &fill);
      addresses.push_back(fill.dst);
    }
  }
  return addresses;
}

Graph instantiate(const detail::SharedContext& context, CUgraph graph) {
  const auto cuda = context->enter();
  auto state = std::make_shared<detail::GraphState>(context);
  state->buffers = context->allocations().containing(addresses_in(*context, graph));
  cuda->GraphInstantiateWithFlags(&state->executable.handle, graph, 0);
  return detail::Access::make<Graph>(std::move(state));
}

}  // namespace

Graph Graph::capture(const Stream& stream, const std::function<void()>& work) {
  if (stream.handle() == nullptr) fail("capture: the default stream cannot be captured; make a Stream");
  const detail::SharedContext& context = state_of(stream).context;
  // A buffer that `work` drops must not be freed into the capture.
  const auto held_meanwhile = context->allocations().all();
  detail::Resource<CUgraph, &driver::Api::GraphDestroy> graph{context};

  // Relaxed, so that compiling or destroying things meanwhile, on any thread, does not spoil the capture.
  context->enter()->StreamBeginCapture(stream.handle(), CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    work();
  } catch (...) {
    context->enter()->StreamEndCapture.unchecked(stream.handle(), &graph.handle);
    throw;
  }
  context->enter()->StreamEndCapture(stream.handle(), &graph.handle);
  return instantiate(context, graph.handle);
}

detail::KernelChain::KernelChain(StreamState& stream) : stream_{stream} {
  stream_.context->enter()->GraphCreate(&graph_.handle, 0);
  stream_.chain = this;
}

Graph detail::KernelChain::record(const Stream& stream, const std::function<void()>& work) {
  KernelChain chain{state_of(stream)};
  work();
  return instantiate(chain.graph_.context, chain.graph_.handle);
}

void detail::KernelChain::add(CUfunction function, const CUlaunchConfig& launch, void** arguments) {
  const auto cuda = stream_.context->enter();
  const CUDA_KERNEL_NODE_PARAMS params{function,         launch.gridDimX,       launch.gridDimY,
                                       launch.gridDimZ,  launch.blockDimX,      launch.blockDimY,
                                       launch.blockDimZ, launch.sharedMemBytes, arguments};
  CUgraphNode node = nullptr;
  cuda->GraphAddKernelNode(&node, graph_.handle, nullptr, 0, &params);
  CUgraphEdgeData edge{};
  for (const CUlaunchAttribute& attribute : std::span{launch.attrs, launch.numAttrs}) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
      edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    } else {
      cuda->GraphKernelNodeSetAttribute(node, attribute.id, &attribute.value);
    }
  }
  if (last_ != nullptr) cuda->GraphAddDependencies(graph_.handle, &last_, &node, &edge, 1);
  last_ = node;
}

void Graph::launch(const Stream& stream) const {
  const auto& executable = state_->executable;
  executable.context->require_same(*state_of(stream).context, "graph");
  executable.context->enter()->GraphLaunch(executable.handle, stream.handle());
}

}  // namespace kjit
