#include "engine/megakernel/engine.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/resource.hpp"

namespace kjit::models {
namespace {

namespace mega = device::megakernel;

int blocks_for(const Compiler& compiler, int max_blocks) {
  return std::min(max_blocks, context_of(compiler, "a decoder").device().multiprocessors);
}

void describe_tokens(const Pass& pass, mega::Params& params) {
  for (const Piece& piece : pass.pieces) {
    const int unwanted = piece.count - piece.wanted;
    for (int i = 0; i < piece.count; ++i) {
      params.tokens[params.token_count++] = {piece.tokens[i],
                                             piece.position + i,
                                             piece.shift,
                                             params.sequences,
                                             piece.slot,
                                             piece.slot_after(i).value_or(mega::unwanted),
                                             i < unwanted ? mega::unwanted : piece.first_row + i - unwanted};
    }
    params.first_tokens[++params.sequences] = params.token_count;
  }
}

}  // namespace

bool megakernel_is_faster(const ModelConfig& config, int tokens) {
  if (config.ranks) return false;
  if (!config.ops_of<Moe>().empty()) return tokens <= 2;  // tokens that share an expert each read it
  return tokens <= 8 || (!config.is_packed() && !config.is_recurrent());
}

std::future<void> MegakernelEngine::compile_ahead(const Compiler& compiler, const ModelConfig& config,
                                                  const CacheLayout& layout, int max_blocks,
                                                  std::vector<int> sizes) {
  return std::async(std::launch::async,
                    [=, sizes = std::move(sizes), reaches = config.reaches(layout.max_context)] {
                      parallel_for(sizes.size() * reaches.size(), [&](std::size_t i) {
                        const MegakernelShape shape{blocks_for(compiler, max_blocks),
                                                    megakernel_width(sizes[i / reaches.size()]),
                                                    reaches[i % reaches.size()],
                                                    false,
                                                    layout.taps,
                                                    layout.dtype};
                        MegakernelPlan{config, compiler.arch(), shape}.compile(compiler);
                      });
                    });
}

MegakernelEngine::MegakernelEngine(DeviceBuffers& buffers, int max_blocks)
    : buffers_{buffers}, blocks_{blocks_for(buffers.weights.compiler, max_blocks)} {
  const CacheLayout& layout = buffers.layout;
  arena_.add(
      page_tables_, DType::i32,
      {std::min<int>(layout.sequences, mega::max_tokens), layout.groups.size(), layout.pages_per_sequence()});
  arena_.add(gave_up_, DType::i32, {1});
  arena_.allocate("the megakernel's page tables");
  spoilt_[0] = 0;
  mailbox_[0] = {};
  mend();
}

const MegakernelEngine::Attempt& MegakernelEngine::attempt(int tokens, Reach reach, bool traced) {
  const MegakernelShape shape{blocks_, megakernel_width(tokens), reach,
                              traced,  buffers_.layout.taps,     buffers_.layout.dtype};
  if (const auto known = attempts_.find(shape); known != attempts_.end()) return known->second;
  Attempt made;
  try {
    made.instance = std::make_unique<MegakernelInstance>(
        buffers_.config, shape, Placement{buffers_.weights, buffers_.storage, page_tables_}, stream_);
  } catch (const Unavailable& error) {
    made.refusal = error.what();
  } catch (const CompileError& error) {
    made.refusal = error.what();
  }
  return attempts_[shape] = std::move(made);
}

const std::optional<std::string>& MegakernelEngine::refusal(int tokens, Reach reach) {
  return attempt(tokens, reach).refusal;
}

bool MegakernelEngine::is_sound() const { return std::atomic_ref{spoilt_[0]}.load() == 0; }

void MegakernelEngine::mend() {
  if (!is_sound()) {
    stream_.synchronize();
    spoilt_[0] = 0;
  }
  stream_.fill(gave_up_.data, std::byte{0}, sizeof(int));
}

void MegakernelEngine::restart_phases() {
  for (const auto& [shape, made] : attempts_) {
    if (made.instance) made.instance->clear_channels();
  }
  stream_.synchronize();
  mailbox_[0] = {};
  last_phase_ = 1;
}

void MegakernelEngine::upload_page_tables(const Pass& pass) {
  for (int sequence = 0; sequence < std::ssize(pass.pieces); ++sequence) {
    for (int group = 0; group < page_tables_.shape[1]; ++group) {
      const std::vector<int>& pages = pass.pieces[sequence].tables[group].pages;
      std::vector<int>& uploaded = uploaded_pages_[{sequence, group}];
      const std::span changed{std::ranges::mismatch(pages, uploaded).in1, pages.end()};
      if (changed.empty()) continue;
      auto* row =
          static_cast<int*>(page_tables_.slice(0, sequence, sequence + 1).slice(1, group, group + 1).data);
      stream_.copy(row + (changed.data() - pages.data()), changed.data(), changed.size_bytes());
      uploaded = pages;
    }
  }
}

MegakernelEngine::Params MegakernelEngine::next_launch(const Pass& pass, int steps) {
  const std::uint32_t phases = steps * instance_for(pass).phases();
  if (phases > UINT32_MAX - last_phase_) restart_phases();
  upload_page_tables(pass);
  const Weight& table = buffers_.config.lookup.table;
  Params params{.logits = static_cast<float*>(buffers_.batch.logits.data),
                .slot_bytes = buffers_.storage.slot_bytes(),
                .table_pitch = page_tables_.strides[0],
                .gave_up = static_cast<int*>(gave_up_.data),
                .spoilt = spoilt_.data(),
                .mailbox = mailbox_.data(),
                .drawn = static_cast<const int*>(buffers_.drawn.data),
                .vocabulary = table ? table->rows() : INT32_MAX,
                .hidden_states = buffers_.hidden_states.data,
                .tap_pitch = buffers_.hidden_states.strides[0],
                .greedy = pass.greedy,
                .steps = steps,
                .last_phase = std::exchange(last_phase_, last_phase_ + phases)};
  std::ranges::fill(params.end_tokens, -1);
  describe_tokens(pass, params);
  return params;
}

void MegakernelEngine::run(const Pass& pass) { instance_for(pass).launch(next_launch(pass, 1)); }

bool MegakernelEngine::generate(const Pass& pass, const Run& run) {
  const int position = pass.pieces[0].position;
  const int in_reach = pass.reach == Reach::near ? buffers_.config.near_positions - position : run.most;
  if (position % page_tokens == 0) steps_in_time_ = page_tokens;
  Params params =
      next_launch(pass, std::min({run.most, in_reach, steps_in_time_, page_tokens - position % page_tokens}));
  const auto known_ends =
      run.end_tokens.first(std::min<std::size_t>(run.end_tokens.size(), mega::max_end_tokens));
  std::ranges::copy(known_ends, params.end_tokens);
  const bool one_by_one = run.may_interrupt || known_ends.size() < run.end_tokens.size();

  // A recurrent state cannot be taken back, so no step may begin that `emit` could yet forbid.
  const auto allow = [&](int steps) {
    std::atomic_ref{params.mailbox->allowed_steps} =
        mega::packet(params.last_phase, one_by_one ? steps : params.steps);
  };
  allow(1);
  params.greedy = true;
  const MegakernelInstance& instance = instance_for(pass);
  instance.launch(params);
  for (int step = 0; step < params.steps; ++step) {
    const std::optional<int> token = await_token(params, step);
    if (!is_sound()) break;
    if (!token) {
      steps_in_time_ = std::max(step, 1);
      return step > 0;
    }
    if (instance.screens())
      buffers_.completion = [&instance, params, step] { instance.launch_head(params, step); };
    if (!run.emit(*token)) break;
    allow(step + 2);
  }
  return true;
}

std::optional<int> MegakernelEngine::await_token(const Params& params, int step) const {
  const std::atomic_ref place{params.mailbox->tokens[step]};
  for (bool ended = false;; ended = state_of(stream_).is_idle()) {
    if (const mega::Packet sent = place; mega::phase_of(sent) == params.last_phase)
      return mega::bits_of(sent);
    if (ended) return {};
  }
}

std::string MegakernelEngine::trace(const Pass& pass) {
  const auto& [instance, refusal] = attempt(pass.tokens, pass.reach, true);
  if (refusal) fail<Unavailable>("this step cannot be traced: {}", *refusal);
  auto spans = context_.pool().allocate<mega::Span>(stream_, {instance->phases(), blocks_});
  stream_.fill(spans.data(), std::byte{0}, spans.bytes());
  Params params = next_launch(pass, 1);
  params.timeline = spans.data();
  instance->launch(params);
  return chrome_trace(spans.to_host(stream_), blocks_);
}

}  // namespace kjit::models
