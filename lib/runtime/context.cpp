#include <kjit/runtime/context.hpp>

#include <array>
#include <bit>

#include "core/fail.hpp"
#include "runtime/context_state.hpp"

namespace kjit {
namespace detail {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int, std::weak_ptr<ContextState>> contexts;
};

// Never destroyed, because users' static objects may make a Context after it would have been.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

/// What `slot` points to, made anew if its last holder has gone.
template <class State, class Make>
std::shared_ptr<State> shared(std::weak_ptr<State>& slot, const Make& make) {
  std::shared_ptr<State> state = slot.lock();
  if (!state) slot = state = make();
  return state;
}

SharedContext context_of(int ordinal) {
  const std::scoped_lock lock{registry().mutex};
  return shared(registry().contexts[ordinal], [&] { return std::make_shared<ContextState>(ordinal); });
}

Pool pool_of(const SharedContext& context) {
  const std::scoped_lock lock{registry().mutex};
  return Access::make<Pool>(shared(context->shared_pool, [&] { return make_pool(context, 0); }));
}

}  // namespace

ContextState::ContextState(int ordinal) : device_{describe_device(ordinal)} {
  api_.DeviceGet(&handle_, ordinal);
  api_.DevicePrimaryCtxRetain(&context_, handle_);
}

ContextState::~ContextState() {
  {
    const auto cuda = enter();
    cuda->CtxSynchronize.unchecked();
    for (const auto& [key, module] : modules_) cuda->ModuleUnload.unchecked(module);
  }
  api_.DevicePrimaryCtxRelease.unchecked(handle_);
}

std::int64_t ContextState::identity() const {
  CUuuid uuid{};
  api_.DeviceGetUuid(&uuid, handle_);
  const auto halves = std::bit_cast<std::array<std::int64_t, 2>>(uuid);
  return halves[0] ^ halves[1];
}

CUmodule ContextState::load(const Binary& binary, std::size_t cubin) {
  const std::scoped_lock lock{modules_mutex_};
  std::string key = binary.key() + std::to_string(cubin);
  if (const auto loaded = modules_.find(key); loaded != modules_.end()) return loaded->second;
  CUmodule module = nullptr;
  // See `compiler_for_older`.
  enter()->ModuleLoadData(
      &module, binary.arch() < device_.arch() ? binary.ptx().data() : binary.cubins().at(cubin).data());
  return modules_[std::move(key)] = module;
}

std::vector<std::size_t> ContextState::parameter_sizes(CUfunction function) {
  const std::scoped_lock lock{modules_mutex_};
  if (const auto noted = parameter_sizes_.find(function); noted != parameter_sizes_.end())
    return noted->second;
  std::vector<std::size_t> sizes;
  std::size_t offset = 0;
  std::size_t size = 0;
  while (api_.FuncGetParamInfo.unchecked(function, sizes.size(), &offset, &size) == CUDA_SUCCESS)
    sizes.push_back(size);
  return sizes;
}

void ContextState::note_parameter_sizes(CUfunction function, std::vector<std::size_t> sizes) {
  const std::scoped_lock lock{modules_mutex_};
  parameter_sizes_[function] = std::move(sizes);
}

void ContextState::fail_other_device(const ContextState& other, std::string_view what) const {
  fail("the {} is on device {}, but the stream is on device {}", what, device_.ordinal,
       other.device_.ordinal);
}

}  // namespace detail

Context::Context(int ordinal) : state_{detail::context_of(ordinal)}, pool_{detail::pool_of(state_)} {}

const Device& Context::device() const noexcept { return state_->device(); }

void Context::synchronize() const { state_->enter()->CtxSynchronize(); }

}  // namespace kjit
