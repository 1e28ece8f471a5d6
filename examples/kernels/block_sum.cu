// Each block sums a row, with CUB.
#include <cub/block/block_reduce.cuh>

template <class T, int Threads>
__global__ void block_sum(const T* rows, int width, T* sums) {
  using Reduce = cub::BlockReduce<T, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  T own = 0;
  for (int i = threadIdx.x; i < width; i += Threads) own += rows[blockIdx.x * width + i];
  const T sum = Reduce(storage).Sum(own);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
