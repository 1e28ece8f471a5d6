#include <thread>

#include "model/tensor_parallel/ranks_state.hpp"
#include "support/fake_driver.hpp"
#include "support/fake_nccl.hpp"
#include "support/thread_ranks.hpp"

namespace kjit::test {
namespace {

struct Fakes {
  Ranks join() const { return Ranks::nccl(Context{}, 0, 2, NcclId::make()); }

  static void sum(const Ranks& ranks, int device = 0) {
    const Context context{device};
    const Stream stream{context};
    auto values = context.pool().allocate<bf16>(stream, {3, 8});
    state_of(ranks).sum(values, &stream);
  }

  void wait_for_abort() const {
    while (library.communicators[0].stage != nccl::Communicator::aborted) std::this_thread::yield();
  }

  FakeDriver driver;
  FakeNccl library;
  ScopedVariable patience{"KJIT_RANK_TIMEOUT", "1"};
};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE_FIXTURE(Fakes, "two ranks keep NCCL's rules") {
  const NcclId id = NcclId::make();
  CHECK(on_threads(2, [&](int rank, const Ranks::Sum& /*unused*/) {
          const Ranks ranks = Ranks::nccl(Context{rank}, rank, 2, id);
          sum(ranks, rank);
          state_of(ranks).gather(5);
        }) == std::vector<std::string>(2));
  CHECK(library.communicators.at(1).calls ==
        std::vector<nccl::Communicator::Call>{{24, nccl::bfloat16, false}, {4, nccl::int32, false}});
  CHECK(library.communicators[0].stage == nccl::Communicator::destroyed);
  CHECK(library.broken_rules().empty());
  library.communicators[1].calls.pop_back();
  CHECK(library.broken_rules().size() == 1);
}

TEST_CASE_FIXTURE(Fakes, "a rank that never joins is an error in time") {
  library.stalls = true;
  CHECK_ERROR(Error, "has not answered for 1 s", join());
  CHECK(library.broken_rules().empty());
}

TEST_CASE_FIXTURE(Fakes, "a lost rank aborts the communicator, and later sums fail") {
  const char* cause = "remote process exited";
  {
    const Ranks ranks = join();
    SUBCASE("NCCL notices") { library.peer_is_lost = true; }
    SUBCASE("a call does not end") {
      library.stalls = true;
      cause = "has not answered";
      CHECK_ERROR(Error, cause, sum(ranks));
    }
    SUBCASE("its kernel does not end") {
      driver.work_ends = false;
      cause = "has waited 1 s";
      sum(ranks);
    }
    wait_for_abort();
    CHECK_ERROR(Error, cause, sum(ranks));
  }
  CHECK(library.broken_rules().empty());
}

TEST_SUITE_END();

}  // namespace kjit::test
