#include <nanobind/stl/filesystem.h>

#include <algorithm>
#include <set>

#include <kjit/serving/scheduler.hpp>

#include "bell.hpp"
#include "core/files.hpp"
#include "fields.hpp"
#include "grammar.hpp"

namespace kjit::python {
namespace {

void bind_request(nb::module_& module) {
  // C++ owns it, so that the scheduler's thread needs no GIL to let go of it.
  nb::class_<Bell>(module, "Bell")
      .def_static("make", [] { return std::make_shared<Bell>(); })
      .def("fileno", &Bell::file)
      .def("answer", &Bell::answer);
  Fields<Request>{module, "Request"}
      .add_sampling_settings()
      .add("prompt", &Request::prompt, "token ids")
      .add("cache_salt", &Request::cache_salt, "some text")
      .add("prompt_log_probs", &Request::prompt_log_probs, a_count)
      .def(
          "follow",
          [](Request& self, const Matcher& first) {
            self.mask = [own = std::make_shared<Matcher>(first)](auto... arguments) { (*own)(arguments...); };
            self.parallel_mask = true;
          },
          WithoutGil{})
      .def("ring", [](Request& self, Bell& own, std::int64_t tag) {
        self.on_news = [bell = own.shared_from_this(), tag] { bell->ring(tag); };
      });
}

nb::object name_of(std::optional<Finish> finish) {
  constexpr std::array names{"end_token", "max_tokens", "cancelled"};
  return finish ? nb::cast(names.at(static_cast<std::size_t>(*finish))) : nb::none();
}

nb::tuple tuple_of(const ReplyPart& part) {
  return nb::make_tuple(part.tokens, list_of(part.log_probs), name_of(part.finish), part.cached_tokens,
                        list_of(part.prompt_log_probs));
}

/// For a server, which may hold millions of log-probabilities: first any of the prompt. Each token has its
/// own and then `likeliest` more, as pairs of an i32 and an f32. Only those of the likeliest have a token,
/// which is -1 where there are fewer.
nb::tuple poll_packed(Reply& reply, std::size_t likeliest) {
  ReplyPart part = reply.poll();
  std::vector<std::pair<int, float>> pairs;
  for (std::vector<TokenLogProbs>* all : {&part.prompt_log_probs, &part.log_probs}) {
    for (TokenLogProbs& scores : *all) {
      pairs.emplace_back(-1, scores.log_prob);
      scores.likeliest.resize(likeliest, {-1, 0.0F});
      std::ranges::copy(scores.likeliest, std::back_inserter(pairs));
    }
  }
  return nb::make_tuple(part.tokens, nb::bytes{pairs.data(), pairs.size() * sizeof(pairs[0])},
                        name_of(part.finish), part.cached_tokens, part.queued_seconds);
}

/// The default stream of each one's GPU has been made to wait for it.
void update_weights(Scheduler& self, const nb::dict& given) {
  std::map<std::string, ConstTensorView> tensors;
  std::set<int> devices;
  for (const auto& [key, value] : given) {
    const auto name = scalar_from<std::string>(key, "a weight's name");
    devices.insert((tensors[name] = tensor_from(name, value, false)).device);
  }
  devices.erase(host_device);
  const Interruptible call;
  for (const int device : devices) stream_on(device).synchronize();
  self.update_weights(tensors);
}

template <ReplyPart (Reply::*Read)()>
nb::tuple wait_for(Reply& reply) {
  return tuple_of([&] {
    const Interruptible call;
    return (reply.*Read)();
  }());
}

}  // namespace

void bind_scheduler(nb::module_& module) {
  Fields<SchedulerOptions>{module, "SchedulerOptions"}
      .add_loop_options()
      .add("sequences", &SchedulerOptions::sequences, a_count)
      .add("tokens", &SchedulerOptions::tokens, a_count)
      .add("gpu_memory_utilization", &SchedulerOptions::gpu_memory_utilization, "a number")
      .add("host_cache_bytes", &SchedulerOptions::host_cache_bytes, a_count)
      .add("reuse_prefixes", &SchedulerOptions::reuse_prefixes, "True or False");
  bind_request(module);
  nb::class_<Reply>(module, "Reply")
      .def("read", wait_for<&Reply::read>)
      .def("read_all", wait_for<&Reply::read_all>)
      .def("poll_packed", poll_packed)
      .def("cancel", &Reply::cancel);

  // kjit.Scheduler closes it before it lets go, since its thread may be waiting for the GIL.
  nb::class_<Scheduler>(module, "Scheduler")
      .def(nb::init<const Model&, const SchedulerOptions&>(), Stoppable{})
      .def_static(
          "load",
          [](Compilers& compilers, const fs::path& folder, std::optional<int> device,
             const SchedulerOptions& options) {
            return device ? Scheduler::load(compilers.for_device(*device), folder, options)
                          : Scheduler{Model::load_reference(folder), options};
          },
          nb::arg{}, nb::arg{}, nb::arg{}.none(), nb::arg{}, Stoppable{})
      .def_static("follow", Scheduler::follow, Stoppable{})
      .def("submit", &Scheduler::submit)
      .def("update_weights", update_weights)
      .def("reset_prefix_cache", &Scheduler::reset_prefix_cache, Stoppable{})
      .def("sleep", &Scheduler::sleep, Stoppable{})
      .def("wake_up", &Scheduler::wake_up, Stoppable{})
      .def("close", &Scheduler::close, WithoutGil{})
      .def("counts",
           [](const Scheduler& self) {
             const SchedulerCounts now = self.counts();
             return nb::make_tuple(now.waiting, now.running, now.free_tokens, now.prompt_tokens,
                                   now.cached_tokens, now.generated_tokens, now.set_aside);
           })
      .def_prop_ro("draft_counts",
                   [](const Scheduler& self) {
                     const auto [checked, accepted] = self.draft_counts();
                     return std::pair{checked, accepted};
                   })
      .def_prop_ro("sequences", &Scheduler::sequences)
      .def_prop_ro("max_context", &Scheduler::max_context)
      .def_prop_ro("tokens", &Scheduler::tokens)
      .def_prop_ro("chunk", &Scheduler::chunk)
      .def_prop_ro("engine", [](const Scheduler& self) { return std::string{to_string(self.engine())}; })
      .def_prop_ro("vocabulary", &Scheduler::vocabulary)
      .def_prop_ro("end_tokens", &Scheduler::end_tokens);
}

}  // namespace kjit::python
