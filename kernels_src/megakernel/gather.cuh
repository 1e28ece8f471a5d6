// A drafter's way in and its way out: whole vectors, each of which one block takes for one token.
#pragma once

#include "sources.cuh"

namespace kjit::device::megakernel {

template <class Spec>
struct WholeRows : RowOperands {
  using Part = VectorPart<Team<worker_threads>, Spec::length>;

  void load(Block& /*block*/) const {}

  /// Calls `put(part, fours)` with what `get(part)` gives, under any norm.
  template <class Get, class Put>
  void for_each_token(Block& block, const Get& get, const Put& put) const {
#pragma unroll 1
    for (int token = (Config::blocks + block_index() - Spec::first_block) % Config::blocks;
         token < block.token_count(); token += Config::blocks) {
      const Team<worker_threads> team{block, token, true};
      const Part part{team};
      if constexpr (Spec::normed) {
        const auto weights = part.read(norm);
        put(part, normed<Spec::length, Spec::one_plus>(team, get(part), weights, Spec::epsilon, 0));
        sync_workers();
      } else {
        put(part, get(part));
      }
    }
  }

  bf16* row(i64 index) const { return static_cast<bf16*>(rows) + index * Spec::length; }

  bf16* kept_at(const Block& block, int token, int position) const {
    return row(i64{block.page_of(page_table, token, position)} * page_tokens + position % page_tokens);
  }
};

template <class Spec>
struct Gather : WholeRows<Spec> {
  KJIT_CONSTANT Phase name{Spec::name};

  void work(Block& block) const {
    const auto get = [&](const auto& part) {
      constexpr RowSource from{Spec::from};
      const int token = part.team.token;
      const int id = block.shared.token_ids[token];
      const int position = block.position_of(token);
      if (from == RowSource::table && id < Spec::table_rows) return part.read(this->row(id));
      if (from == RowSource::previous && position > 0)
        return part.read(this->kept_at(block, token, position - 1));
      return decltype(part.read(nullptr)){};
    };
    this->for_each_token(
        block, get, [](const auto& part, const auto& fours) { part.send_to(Spec::to, fours, Spec::first); });
  }
};

/// Of the hidden state, as a further part of the phase that has made that.
template <class Spec>
struct Keep : WholeRows<Spec> {
  KJIT_CONSTANT Phase name = Phase::none;

  void work(Block& block) const {
    this->for_each_token(
        block, [](const auto& part) { return part.receive_from(hidden_channel, 0); },
        [&](const auto& part, const auto& fours) {
          const int token = part.team.token;
          part.store(InputRow<>{this->kept_at(block, token, block.position_of(token))}, fours);
        });
  }
};

}  // namespace kjit::device::megakernel
