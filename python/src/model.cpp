#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/tuple.h>

#include <kjit/runtime/event.hpp>

#include "bindings.hpp"
#include "engine/model_state.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::python {
namespace {

using Feeds = std::vector<std::tuple<std::int64_t, std::vector<int>, int>>;

std::vector<Feed> batch_of(const Feeds& feeds) {
  std::vector<Feed> batch;
  for (const auto& [sequence, tokens, logits] : feeds)
    batch.push_back({SequenceId{sequence}, tokens, logits});
  return batch;
}

nb::ndarray<nb::numpy, float> forward(const Model& model, Cache& cache, const Feeds& feeds) {
  auto logits = std::make_unique<std::vector<float>>();
  {
    const Interruptible call;
    model.forward(cache, batch_of(feeds));
    *logits = cache.logits();
  }
  const std::size_t width = model.vocabulary();
  const nb::capsule owner{logits.get(),
                          [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); }};
  std::vector<float>& values = *logits.release();
  return {values.data(), {values.size() / width, width}, owner};
}

void forward_into(const Model& model, Cache& cache, const Feeds& feeds, nb::handle capsule,
                  std::uintptr_t handle) {
  const TensorView out = tensor_from("out", capsule, true);
  const Interruptible call;
  const std::vector<Feed> batch = batch_of(feeds);
  const detail::CacheState& state = models::cache_state(cache);
  if (state.runner.gpu == nullptr) fail("out: the reference gives its logits on the CPU");
  const Context& context = state.runner.gpu->arena.context;
  ops::TensorChecker{context.device().ordinal, DType::f32}.require(
      "out", out, {state.blocks.check(batch), model.vocabulary()});
  const Stream stream = stream_on(out.device, handle);

  const ConstTensorView logits = model.forward(cache, batch);
  const auto order = [&](const Stream& earlier, const Stream& later) {
    Event reached{context};
    reached.record(earlier);
    later.wait(reached);
  };
  order(cache.stream(), stream);
  const bool dense = logits.strides[0] == logits.shape[1] && out.strides[0] == out.shape[1];
  const std::int64_t at_once = dense ? logits.shape[0] : 1;
  for (std::int64_t row = 0; row < logits.shape[0]; row += at_once) {
    const TensorView rows = out.slice(0, row, row + at_once);
    stream.copy(rows.data, logits.slice(0, row, row + at_once).data, models::bytes_of(rows));
  }
  order(stream, cache.stream());
}

}  // namespace

std::optional<DecoderEngine> engine_named(const std::optional<std::string>& name) {
  return name ? std::optional{models::parse_engine(*name)} : std::nullopt;
}

void bind_model(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def_static(
          "load",
          [](Compilers& compilers, const fs::path& folder, std::optional<int> device,
             const std::optional<Ranks>& ranks) {
            const auto load = [&](const auto&... shared) {
              return device ? Model::load(compilers.for_device(*device), folder, shared...)
                            : Model::load_reference(folder, shared...);
            };
            return ranks ? load(*ranks) : load();
          },
          nb::arg{}, nb::arg{}, nb::arg{}.none(), nb::arg{}.none(), Stoppable{})
      .def("forward", forward)
      .def("forward_into", forward_into)
      .def_prop_ro("vocabulary", &Model::vocabulary)
      .def_prop_ro("max_context", &Model::max_context)
      .def_prop_ro("end_tokens", &Model::end_tokens);

  // kjit.Cache holds a lock around these, and around `forward`.
  using Id = std::int64_t;
  nb::class_<Cache>(module, "Cache")
      .def(
          "__init__",
          [](Cache* self, const Model& model, int sequences, std::optional<int> max_context,
             std::optional<int> tokens, const std::string& dtype, int chunk,
             const std::optional<std::string>& engine, std::optional<int> max_blocks) {
            new (self) Cache{model,
                             {sequences, max_context, tokens, models::parse_cache_dtype(dtype), chunk,
                              engine_named(engine), max_blocks}};
          },
          nb::arg{}, nb::arg{}, nb::arg{}.none(), nb::arg{}.none(), nb::arg{}, nb::arg{}, nb::arg{}.none(),
          nb::arg{}.none(), Stoppable{})
      .def("add", [](Cache& self) { return static_cast<Id>(self.add()); })
      .def(
          "fork", [](Cache& self, Id sequence) { return static_cast<Id>(self.fork(SequenceId{sequence})); },
          WithoutGil{})
      .def("truncate",
           [](Cache& self, Id sequence, int length) { self.truncate(SequenceId{sequence}, length); })
      .def("remove", [](Cache& self, Id sequence) { self.remove(SequenceId{sequence}); })
      .def("length", [](const Cache& self, Id sequence) { return self.length(SequenceId{sequence}); })
      .def_prop_ro("engine", [](const Cache& self) { return std::string{to_string(self.engine())}; })
      .def_prop_ro("free_tokens", &Cache::free_tokens);
}

}  // namespace kjit::python
