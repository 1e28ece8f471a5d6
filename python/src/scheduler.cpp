#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <cstring>

#include <kjit/serving/scheduler.hpp>

#include "bell.hpp"
#include "bindings.hpp"
#include "cli/language.hpp"
#include "models/engine_names.hpp"

namespace kjit::python {
namespace {

using Stoppable = nb::call_guard<Interruptible>;

decltype(Request::mask) mask_from(nb::object function) {
  return [held = share_with_threads(std::move(function))](std::optional<int> latest,
                                                          std::span<std::uint32_t> allowed) {
    const nb::gil_scoped_acquire gil;
    try {
      const nb::bytes bits{(*held)(latest)};
      if (bits.size() != allowed.size_bytes())
        fail("mask: expected {} bytes, got {}", allowed.size_bytes(), bits.size());
      std::memcpy(allowed.data(), bits.c_str(), bits.size());
    } catch (const nb::python_error& error) {
      fail<Error>("mask: {}", nb::repr(error.value()).c_str());
    }
  };
}

/// kjit.Scheduler names the members, so that a wrong type can be blamed on one.
template <class Struct>
class Fields : public nb::class_<Struct> {
 public:
  Fields(nb::module_& module, const char* name) : nb::class_<Struct>{module, name} {
    this->def(nb::init<>());
  }

  template <class T>
  Fields& add(const char* name, T Struct::*member, std::string_view expected) {
    return add(name, [=](Struct& self, nb::handle value) { self.*member = scalar_from<T>(value, expected); });
  }

  template <class Set>
  Fields& add(const char* name, const Set& set) {
    this->def_prop_rw(
        name, nullptr, [=](Struct& self, nb::handle value) { blaming(name, [&] { set(self, value); }); },
        nb::for_setter(nb::arg{}.none()));
    return *this;
  }
};

constexpr std::string_view count = "a count";
constexpr std::string_view number = "a number";

void bind_options(nb::module_& module) {
  using Self = SchedulerOptions;
  Fields<Self>{module, "SchedulerOptions"}
      .add("sequences", &Self::sequences, count)
      .add("max_context", &Self::max_context, count)
      .add("tokens", &Self::tokens, count)
      .add("chunk", &Self::chunk, count)
      .add("batch_invariant", &Self::batch_invariant, "True or False")
      .add("reuse_prefixes", &Self::reuse_prefixes, "True or False")
      .add("max_blocks", &Self::max_blocks, count)
      .add("dtype",
           [](Self& self, nb::handle name) {
             self.dtype = models::parse_cache_dtype(scalar_from<std::string>(name, "a name"));
           })
      .add("engine", [](Self& self, nb::handle name) {
        self.engine = engine_named(scalar_from<std::optional<std::string>>(name, "a name"));
      });
}

void bind_request(nb::module_& module) {
  // C++ owns it, so that the scheduler's thread needs no GIL to let go of it.
  nb::class_<Bell>(module, "Bell")
      .def_static("make", [] { return std::make_shared<Bell>(); })
      .def("fileno", &Bell::file)
      .def("answer", &Bell::answer);
  Fields<Request>{module, "Request"}
      .add("prompt", &Request::prompt, "token ids")
      .add("max_tokens", &Request::max_tokens, count)
      .add("temperature", &Request::temperature, number)
      .add("top_k", &Request::top_k, count)
      .add("top_p", &Request::top_p, number)
      .add("min_p", &Request::min_p, number)
      .add("seed", &Request::seed, "an integer of 64 bits")
      .add("repetition_penalty", &Request::repetition_penalty, number)
      .add("presence_penalty", &Request::presence_penalty, number)
      .add("frequency_penalty", &Request::frequency_penalty, number)
      .add("end_tokens", &Request::end_tokens, "token ids")
      .add("log_probs", &Request::log_probs, count)
      .add("cache_salt", &Request::cache_salt, "some text")
      .add("mask",
           [](Request& self, nb::handle mask) {
             if (!mask.is_none()) self.mask = mask_from(scalar_from<nb::callable>(mask, "a function"));
           })
      .def("ring", [](Request& self, Bell& own, std::int64_t tag) {
        self.on_news = [bell = own.shared_from_this(), tag] { bell->ring(tag); };
      });
}

nb::object name_of(std::optional<Finish> finish) {
  constexpr std::array names{"end_token", "max_tokens", "cancelled"};
  return finish ? nb::cast(names.at(static_cast<std::size_t>(*finish))) : nb::none();
}

nb::tuple tuple_of(const ReplyPart& part) {
  nb::list log_probs;
  for (const auto& [log_prob, likeliest] : part.log_probs)
    log_probs.append(nb::make_tuple(log_prob, likeliest));
  return nb::make_tuple(part.tokens, log_probs, name_of(part.finish), part.cached_tokens);
}

/// For a server, which may hold millions of log-probabilities: each token's own and then `likeliest` more, as
/// pairs of an i32 and an f32. Where there are fewer, the token is -1.
nb::tuple poll_packed(Reply& reply, std::size_t likeliest) {
  ReplyPart part = reply.poll();
  std::vector<std::pair<int, float>> pairs;
  for (std::size_t i = 0; i < part.log_probs.size(); ++i) {
    pairs.emplace_back(part.tokens[i], part.log_probs[i].log_prob);
    part.log_probs[i].likeliest.resize(likeliest, {-1, 0.0F});
    std::ranges::copy(part.log_probs[i].likeliest, std::back_inserter(pairs));
  }
  return nb::make_tuple(part.tokens, nb::bytes{pairs.data(), pairs.size() * sizeof(pairs[0])},
                        name_of(part.finish), part.cached_tokens);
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
  bind_options(module);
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
      .def("close", &Scheduler::close, WithoutGil{})
      .def("counts",
           [](const Scheduler& self) {
             const SchedulerCounts now = self.counts();
             return nb::make_tuple(now.waiting, now.running, now.free_tokens, now.prompt_tokens,
                                   now.cached_tokens, now.generated_tokens, now.set_aside);
           })
      .def_prop_ro("sequences", &Scheduler::sequences)
      .def_prop_ro("max_context", &Scheduler::max_context)
      .def_prop_ro("tokens", &Scheduler::tokens)
      .def_prop_ro("chunk", &Scheduler::chunk)
      .def_prop_ro("engine", [](const Scheduler& self) { return std::string{to_string(self.engine())}; })
      .def_prop_ro("vocabulary", &Scheduler::vocabulary)
      .def_prop_ro("end_tokens", &Scheduler::end_tokens);

  using Server = cli::ServerSettings;
  nb::class_<Server>(module, "ServerSettings")
      .def_ro("folder", &Server::folder)
      .def_prop_ro("name", [](const Server& self) { return text_of(self.name); })
      .def_prop_ro("host", [](const Server& self) { return text_of(self.host); })
      .def_ro("port", &Server::port)
      .def_ro("api_key", &Server::api_key)
      .def_ro("vocabulary", &Server::vocabulary)
      .def_ro("end_tokens", &Server::end_tokens)
      .def_ro("split", &Server::split)
      .def_ro("max_queue", &Server::max_queue)
      .def_ro("allow_special_tokens", &Server::allow_special_tokens)
      .def_ro("report_cached_tokens", &Server::report_cached_tokens)
      .def(
          "load", [](const Server& self) { return self.load(); }, Stoppable{});
}

}  // namespace kjit::python
