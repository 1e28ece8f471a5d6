// The list of a step's phases. The loader and the workers walk it alike, so their orders cannot differ.
//
// A kind of entry is a struct of its operands, specialised by a `Spec` of constants. It has a `load` that
// streams what it needs into the ring, a `work` that takes that out again, and the `name` of the phase that
// it begins. With no name, it is a further part of the phase before.
#pragma once

#include "block.cuh"

namespace kjit::device::megakernel {

template <class... Kinds>
class PhaseList {
 public:
  explicit PhaseList(const Block& block) : next_{block.shared.phases} {}

  /// A call would move the block's state to local memory.
  template <class Visit>
  __forceinline__ void for_each(const Visit& visit) {
#pragma unroll 1
    while ((kind_ = uniform(kind_)) != end_of_list) visit_next<0, Kinds...>(visit);
  }

 private:
  template <int Number, class Kind, class... Rest, class Visit>
  __forceinline__ void visit_next(const Visit& visit) {
    if constexpr (sizeof...(Rest) > 0) {
      if (kind_ != Number) return visit_next<Number + 1, Rest...>(visit);
    }
    const Kind& phase = *reinterpret_cast<const Kind*>(next_ + 1);
    next_ += 1 + sizeof(Kind) / sizeof(Word);
    kind_ = static_cast<int>(*next_);  // now, so that nothing waits for it later
    visit(phase);
  }

  const Word* next_;
  int kind_ = static_cast<int>(*next_);
};

}  // namespace kjit::device::megakernel
