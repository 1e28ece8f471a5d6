// Models, caches and schedulers.

#include <algorithm>
#include <mutex>
#include <utility>

#include <kjit/serving/scheduler.hpp>

#include "c/boundary.hpp"
#include "engine/model_state.hpp"
#include "model/sampling_options.hpp"

using namespace kjit;
using namespace kjit::c;

struct kjit_model {
  Model model;
};

struct kjit_cache {
  Cache cache;
  ConstTensorView logits{};  // whose shape and strides the caller is lent
};

struct kjit_scheduler {
  Scheduler scheduler;
};

namespace {

/// A request's callbacks. The scheduler's thread may outlive the reply, and with it the caller's `user`.
struct Hearer {
  std::recursive_mutex mutex;
  bool listens = true;
};

}  // namespace

struct kjit_reply {
  Reply reply;
  std::shared_ptr<Hearer> hearer;
  std::vector<int> tokens{};
  std::vector<float> log_probs{};
};

namespace {

/// The members that a cache's and a scheduler's options share.
template <class Options>
Options options_from(const auto& given) {
  Options options;
  if (given.sequences != 0) options.sequences = given.sequences;
  if (given.max_context != 0) options.max_context = given.max_context;
  if (given.tokens != 0) options.tokens = given.tokens;
  if (given.chunk != 0) options.chunk = given.chunk;
  if (given.dtype != nullptr) options.dtype = models::parse_cache_dtype(given.dtype);
  if (given.engine != nullptr) options.engine = models::parse_engine(given.engine);
  return options;
}

std::vector<int> tokens_from(const std::int32_t* first, std::size_t count, std::string_view name) {
  const std::span tokens = need_array(first, count, name);
  return {tokens.begin(), tokens.end()};
}

Request request_from(const kjit_request& given, const std::shared_ptr<Hearer>& hearer) {
  Request request{.prompt = tokens_from(given.prompt, given.prompt_count, "prompt")};
  if (given.max_tokens != 0) request.max_tokens = given.max_tokens;
  models::for_each_sampling_option(
      [](const char* /*name*/, const char* /*help*/, auto from, auto& to) { to = from != 0 ? from : to; },
      given, request);
  if (given.seed != nullptr) request.seed = *given.seed;
  if (given.end_tokens != nullptr || given.end_token_count != 0)
    request.end_tokens = tokens_from(given.end_tokens, given.end_token_count, "end_tokens");
  if (given.cache_salt != nullptr) request.cache_salt = given.cache_salt;
  request.min_tokens = static_cast<int>(std::clamp<std::int64_t>(given.min_tokens, INT32_MIN, INT32_MAX));
  const double* bias = need_array(given.biases, given.bias_count, "biases").data();
  for (const int token : need_array(given.bias_tokens, given.bias_count, "bias_tokens"))
    request.logit_bias[token] += *bias++;
  if (given.log_probs != 0) request.log_probs = 0;
  if (given.mask != nullptr) {
    request.mask = [given, hearer](std::optional<int> latest, std::span<std::uint32_t> allowed) {
      const std::scoped_lock lock{hearer->mutex};
      if (hearer->listens && given.mask(given.user, latest.value_or(-1), allowed.data(), allowed.size()) != 0)
        fail<Error>("the request's mask failed");
    };
  }
  if (given.on_news != nullptr) {
    request.on_news = [given, hearer] {
      const std::scoped_lock lock{hearer->mutex};
      if (hearer->listens) given.on_news(given.user);
    };
  }
  return request;
}

kjit_status read_part(kjit_reply* reply, kjit_reply_part* part, ReplyPart (Reply::*read)()) {
  return guarded([&] {
    write_struct(part, "part", [&] {
      ReplyPart news = (need(reply, "reply").reply.*read)();
      reply->tokens = std::move(news.tokens);
      reply->log_probs.clear();
      for (const TokenLogProbs& scores : news.log_probs) reply->log_probs.push_back(scores.log_prob);
      return kjit_reply_part{
          .tokens = reply->tokens.data(),
          .log_probs = reply->log_probs.data(),
          .count = reply->tokens.size(),
          .finish = news.finish ? KJIT_END_TOKEN + static_cast<int>(*news.finish) : KJIT_RUNNING,
          .cached_tokens = news.cached_tokens};
    });
  });
}

}  // namespace

kjit_status kjit_model_load(const kjit_compiler* compiler, const char* folder, kjit_model** model) {
  return create(model, "model", [&] {
    return Model::load(need(compiler, "compiler").compiler, need_text(folder, "folder"));
  });
}

kjit_status kjit_model_load_reference(const char* folder, kjit_model** model) {
  return create(model, "model", [&] { return Model::load_reference(need_text(folder, "folder")); });
}

kjit_status kjit_model_describe(const kjit_model* model, kjit_model_info* info) {
  return guarded([&] {
    const Model& own = need(model, "model").model;
    write_struct(info, "info", [&] {
      return kjit_model_info{0, own.vocabulary(), own.max_context(), own.end_tokens().data(),
                             own.end_tokens().size()};
    });
  });
}

kjit_status kjit_cache_create(const kjit_model* model, const kjit_cache_options* options,
                              kjit_cache** cache) {
  return create(cache, "cache", [&] {
    return Cache{need(model, "model").model, options_from<CacheOptions>(read_struct(options, "options"))};
  });
}

kjit_status kjit_cache_add(kjit_cache* cache, int64_t* sequence) {
  return guarded([&] {
    int64_t& result = need(sequence, "sequence");
    result = static_cast<int64_t>(need(cache, "cache").cache.add());
  });
}

kjit_status kjit_cache_fork(kjit_cache* cache, int64_t sequence, int64_t* copy) {
  return guarded([&] {
    int64_t& result = need(copy, "copy");
    result = static_cast<int64_t>(need(cache, "cache").cache.fork(SequenceId{sequence}));
  });
}

kjit_status kjit_cache_truncate(kjit_cache* cache, int64_t sequence, int32_t length) {
  return guarded([&] { need(cache, "cache").cache.truncate(SequenceId{sequence}, length); });
}

kjit_status kjit_cache_remove(kjit_cache* cache, int64_t sequence) {
  return guarded([&] { need(cache, "cache").cache.remove(SequenceId{sequence}); });
}

kjit_status kjit_cache_length(const kjit_cache* cache, int64_t sequence, int32_t* length) {
  return guarded([&] {
    int32_t& result = need(length, "length");
    result = need(cache, "cache").cache.length(SequenceId{sequence});
  });
}

kjit_status kjit_model_forward(const kjit_model* model, kjit_cache* cache, const kjit_feed* feeds,
                               size_t count, kjit_tensor* logits) {
  return guarded([&] {
    kjit_tensor& result = need(logits, "logits");
    std::vector<Feed> batch;
    for_each_struct(feeds, count, "feeds", [&](const kjit_feed& feed) {
      if (!std::in_range<int>(feed.logits)) fail("feeds: logits is out of range: {}", feed.logits);
      batch.push_back({SequenceId{feed.sequence}, need_array(feed.tokens, feed.token_count, "tokens"),
                       static_cast<int>(feed.logits)});
    });
    ConstTensorView& rows = need(cache, "cache").logits;
    rows = need(model, "model").model.forward(cache->cache, batch);
    result = {const_cast<void*>(rows.data),
              {rows.device == host_device ? KJIT_CPU : KJIT_CUDA, std::max(rows.device, 0)},
              2,
              {KJIT_FLOAT, 32, 1},
              &rows.shape[0],
              &rows.strides[0]};
  });
}

kjit_status kjit_cache_stream(const kjit_cache* cache, kjit_stream* stream) {
  return guarded([&] {
    kjit_stream& result = need(stream, "stream");
    result = need(cache, "cache").cache.stream().handle();
  });
}

kjit_status kjit_cache_logits(const kjit_cache* cache, float* logits, size_t count) {
  return guarded([&] {
    const std::span place = need_array(logits, count, "logits");
    const std::vector<float> values = need(cache, "cache").cache.logits();
    if (values.size() != count) fail("count: there are {} logits, got {}", values.size(), count);
    std::ranges::copy(values, place.begin());
  });
}

kjit_status kjit_scheduler_create(const kjit_model* model, const kjit_scheduler_options* options,
                                  kjit_scheduler** scheduler) {
  return create(scheduler, "scheduler", [&] {
    const kjit_scheduler_options given = read_struct(options, "options");
    auto how = options_from<SchedulerOptions>(given);
    how.batch_invariant = given.batch_invariant != 0;
    how.reuse_prefixes = given.no_prefix_reuse == 0;
    if (given.drafts != 0)
      how.drafts = static_cast<int>(std::clamp<std::int64_t>(given.drafts, INT32_MIN, INT32_MAX));
    if (given.draft_model != nullptr) how.draft_model = given.draft_model->model;
    if (given.draft_format != nullptr) how.draft_format = given.draft_format;
    how.always_draft = given.always_draft != 0;
    how.host_cache_bytes = given.host_cache_bytes;
    return Scheduler{need(model, "model").model, how};
  });
}

kjit_status kjit_scheduler_engine(const kjit_scheduler* scheduler, const char** name) {
  return guarded(
      [&] { need(name, "name") = to_string(need(scheduler, "scheduler").scheduler.engine()).data(); });
}

kjit_status kjit_scheduler_draft_counts(const kjit_scheduler* scheduler, int64_t* checked,
                                        int64_t* accepted) {
  return guarded([&] {
    const DraftCounts counts = need(scheduler, "scheduler").scheduler.draft_counts();
    std::tie(need(checked, "checked"), need(accepted, "accepted")) =
        std::pair{counts.checked, counts.accepted};
  });
}

kjit_status kjit_scheduler_submit(kjit_scheduler* scheduler, const kjit_request* request,
                                  kjit_reply** reply) {
  return create(reply, "reply", [&]() -> kjit_reply {
    const auto hearer = std::make_shared<Hearer>();
    return {
        need(scheduler, "scheduler").scheduler.submit(request_from(read_struct(request, "request"), hearer)),
        hearer};
  });
}

kjit_status kjit_reply_read(kjit_reply* reply, kjit_reply_part* part) {
  return read_part(reply, part, &Reply::read);
}
kjit_status kjit_reply_poll(kjit_reply* reply, kjit_reply_part* part) {
  return read_part(reply, part, &Reply::poll);
}

kjit_status kjit_reply_cancel(kjit_reply* reply) {
  return guarded([&] { need(reply, "reply").reply.cancel(); });
}

void kjit_reply_destroy(kjit_reply* reply) {
  if (reply != nullptr) {
    const std::scoped_lock lock{reply->hearer->mutex};
    reply->hearer->listens = false;
  }
  delete reply;
}

void kjit_model_destroy(kjit_model* model) { delete model; }
void kjit_cache_destroy(kjit_cache* cache) { delete cache; }
void kjit_scheduler_destroy(kjit_scheduler* scheduler) { delete scheduler; }
