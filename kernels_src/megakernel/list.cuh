// The list of a step's phases. The loader and the workers walk it alike, so their orders cannot differ.
//
// A kind of phase is a struct of its operands, specialised by a `Spec` of constants. It has a `name`, a
// `load` that streams what it needs into the ring, and a `work` that takes that out again.
#pragma once

#include "block.cuh"

namespace kjit::device::megakernel {

template <class... Kinds>
class PhaseList {
 public:
  explicit PhaseList(const Block& block) : next_{block.shared.phases} {}

  template <class Visit>
  void for_each(const Visit& visit) {
#pragma unroll 1
    while ((kind_ = uniform(kind_)) != end_of_list) visit_next<0, Kinds...>(visit);
  }

 private:
  template <int Number, class Kind, class... Rest, class Visit>
  void visit_next(const Visit& visit) {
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
