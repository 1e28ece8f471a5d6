#include "models/engines/megakernel_engine.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "models/engines/timeline.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::models {
namespace {

namespace mega = device::megakernel;

constexpr int drawn_token = -1;

int blocks_for(const Compiler& compiler, int max_blocks) {
  return std::min(max_blocks, context_of(compiler, "a decoder").device().multiprocessors);
}

}  // namespace

std::future<void> MegakernelEngine::compile_ahead(const Compiler& compiler, const ModelConfig& config,
                                                  int max_context, int max_blocks) {
  return std::async(std::launch::async, [=] {
    for (const Reach reach : config.reaches(max_context))
      MegakernelPlan{config, compiler.arch(), blocks_for(compiler, max_blocks), reach}.compile(compiler);
  });
}

MegakernelEngine::MegakernelEngine(ComposedEngine& host, int max_blocks)
    : host_{host}, uploaded_pages_(host.layout.groups.size()) {
  arena_.add(page_tables_, DType::i32, {uploaded_pages_.size(), host.layout.pages_per_sequence()});
  arena_.add(gave_up_, DType::i32, {1});
  arena_.allocate("the megakernel's page tables");

  const Compiler& compiler = host.weights.compiler;
  const Placement placement{host.weights, host.memory, page_tables_};
  for (const Reach reach : host.config.reaches(host.layout.max_context)) {
    const MegakernelPlan plan{host.config, compiler.arch(), blocks_for(compiler, max_blocks), reach,
                              &placement};
    Variant& variant =
        variants_.emplace(reach, Variant{plan, plan.compile(compiler).kernel("decode_steps")}).first->second;
    arena_.add(variant.phases, DType::i64, {plan.list.words.size()});
  }
  auto sizes = variants_.at(Reach::near).plan.list.packets;
  for (int& size : sizes) size = round_up<int>(size, 128 / sizeof(mega::Packet));  // whole cache lines
  arena_.add(channels_, DType::i64, {std::accumulate(sizes.begin(), sizes.end(), 0)});
  arena_.allocate("the megakernel's channels");

  for (const auto& [reach, variant] : variants_)
    stream_.copy(variant.phases.data, variant.plan.list.words.data(), bytes_of(variant.phases));
  fixed_ = {.logits = static_cast<float*>(host.step_logits().data),
            .gave_up = static_cast<int*>(gave_up_.data),
            .spoilt = spoilt_.data(),
            .mailbox = mailbox_.data(),
            .drawn = static_cast<const int*>(host.next_tokens().data)};
  std::exclusive_scan(sizes.begin(), sizes.end(), fixed_.channels,
                      static_cast<mega::Packet*>(channels_.data));
  std::ranges::fill(fixed_.end_tokens, -1);
  spoilt_[0] = 0;
  mend();
  restart_phases();
}

void MegakernelEngine::require_sound() const {
  if (std::atomic_ref{spoilt_[0]}.load() == 0) return;
  fail<Error>(
      "a block of the megakernel waited too long for another, so the context is lost: reset the decoder");
}

void MegakernelEngine::mend() {
  if (std::atomic_ref{spoilt_[0]}.load() != 0) {
    stream_.synchronize();
    spoilt_[0] = 0;
  }
  stream_.fill(gave_up_.data, std::byte{0}, sizeof(int));
}

void MegakernelEngine::restart_phases() {
  stream_.fill(channels_.data, std::byte{0}, bytes_of(channels_));
  stream_.synchronize();
  mailbox_[0] = {};
  last_phase_ = 1;
}

void MegakernelEngine::upload_page_tables(const Piece& piece) {
  for (int group = 0; group < std::ssize(uploaded_pages_); ++group) {
    const std::vector<int>& pages = piece.tables[group].pages;
    const std::span changed{std::ranges::mismatch(pages, uploaded_pages_[group]).in1, pages.end()};
    if (changed.empty()) continue;
    auto* row = static_cast<int*>(page_tables_.slice(0, group, group + 1).data);
    stream_.copy(row + (changed.data() - pages.data()), changed.data(), changed.size_bytes());
    uploaded_pages_[group] = pages;
  }
}

MegakernelEngine::Params MegakernelEngine::next_launch(const Pass& pass, int token, int steps) {
  const Variant& variant = variants_.at(pass.reach);
  const std::uint32_t phases = steps * variant.plan.list.phases;
  if (phases > UINT32_MAX - last_phase_) restart_phases();
  host_.memory.prepare(pass);
  upload_page_tables(pass.pieces[0]);
  Params params = fixed_;
  params.phases = static_cast<const mega::Word*>(variant.phases.data);
  params.token = token;
  params.position = pass.pieces[0].position;
  params.steps = steps;
  params.last_phase = std::exchange(last_phase_, last_phase_ + phases);
  return params;
}

void MegakernelEngine::launch(const Pass& pass, const Params& params) const {
  const Variant& variant = variants_.at(pass.reach);
  variant.kernel.launch(stream_,
                        {.grid = variant.plan.blocks,
                         .block = mega::block_threads,
                         .shared_bytes = static_cast<std::size_t>(variant.plan.shared_bytes),
                         .cooperative = true},
                        params);
}

void MegakernelEngine::step(const Pass& pass, int token) { launch(pass, next_launch(pass, token, 1)); }

bool MegakernelEngine::run(const Pass& pass, const Run& run) {
  const int position = pass.pieces[0].position;
  const int in_reach = pass.reach == Reach::near ? host_.config.near_positions - position : run.most;
  if (position % page_tokens == 0) steps_in_time_ = page_tokens;
  Params params =
      next_launch(pass, drawn_token,
                  std::min({run.most, in_reach, steps_in_time_, page_tokens - position % page_tokens}));
  const auto known_ends =
      run.end_tokens.first(std::min<std::size_t>(run.end_tokens.size(), mega::max_end_tokens));
  std::ranges::copy(known_ends, params.end_tokens);
  const bool one_by_one = run.may_interrupt || known_ends.size() < run.end_tokens.size();

  // A recurrent state cannot be taken back, so no step may begin that `hear` could yet forbid.
  const auto allow = [&](int steps) {
    std::atomic_ref{params.mailbox->allowed_steps} =
        mega::packet(params.last_phase, one_by_one ? steps : params.steps);
  };
  allow(1);
  launch(pass, params);
  ended_.record(stream_);
  for (int step = 0; step < params.steps; ++step) {
    const std::optional<int> token = await_token(params, step);
    require_sound();
    if (!token) {
      steps_in_time_ = std::max(step, 1);
      return step > 0;
    }
    if (!run.hear(*token)) break;
    allow(step + 2);
  }
  return true;
}

std::optional<int> MegakernelEngine::await_token(const Params& params, int step) const {
  const std::atomic_ref place{params.mailbox->tokens[step]};
  for (bool ended = false;; ended = ended_.reached()) {
    if (const mega::Packet sent = place; mega::phase_of(sent) == params.last_phase)
      return mega::bits_of(sent);
    if (ended) return {};
  }
}

std::string MegakernelEngine::trace_step(const Pass& pass, int token) {
  const MegakernelPlan& plan = variants_.at(pass.reach).plan;
  auto spans = context_.pool().allocate<mega::Span>(stream_, {plan.list.phases, plan.blocks});
  stream_.fill(spans.data(), std::byte{0}, spans.bytes());
  Params params = next_launch(pass, token, 1);
  params.timeline = spans.data();
  launch(pass, params);
  const std::vector<mega::Span> timeline = spans.to_host(stream_);
  require_sound();
  return chrome_trace(timeline, plan.blocks);
}

}  // namespace kjit::models
