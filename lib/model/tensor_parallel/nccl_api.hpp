// The little of NCCL that kjit calls, as nccl.h declares it from version 2.14 on.
#pragma once

#include <kjit/models/ranks.hpp>

namespace kjit::nccl {

enum Result : int { success = 0, in_progress = 7 };
enum Type : int { int32 = 2, float32 = 7, bfloat16 = 9 };
enum Operation : int { sum = 0 };

struct Communicator;

/// Later versions give their further members defaults.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;  // or a call could wait for ever on a rank that has died
};

struct Api {
  Result (*GetUniqueId)(NcclId* id);
  Result (*CommInitRankConfig)(Communicator** made, int count, NcclId id, int rank, Config* config);
  Result (*CommGetAsyncError)(Communicator* communicator, Result* state);
  Result (*AllReduce)(const void* from, void* to, std::size_t count, Type type, Operation operation,
                      Communicator* communicator, CUstream_st* stream);
  Result (*CommFinalize)(Communicator* communicator);
  Result (*CommDestroy)(Communicator* communicator);
  Result (*CommAbort)(Communicator* communicator);
  const char* (*GetErrorString)(Result result);
};

/// Loads it on first use. Throws Unavailable.
const Api& api();

/// Puts `table` in its place, for tests. A null pointer puts it back.
void substitute(const Api* table) noexcept;

}  // namespace kjit::nccl
