// Sharing the rows of a batch of matrix products among the threads.
#pragma once

#include "call.h"
#include "product.h"

namespace batchrules {

constexpr int kBlockRows = 16 * kTileRows;

// Rows that meet the same right factor. Where slices share that, they may come from several.
template <class T>
struct Block {
  // The row of the whole result that the first one is.
  int64_t first = 0, count = 0;
  const T* right = nullptr;
  int64_t slices[kBlockRows], rows[kBlockRows];
};

// Calls `run(block)` for blocks of all the `rows` of every slice, in parallel. A row
// meets its factor this many `times`.
template <class T, class Run>
int for_each_block(ThreadPool pool, Batch batch, int64_t rows, View<const T> right, int64_t times,
                   Run run) {
  const int64_t cost = times * (8 + right.size(-2)) * (8 + right.size(-1)) / 8;
  return parallel_for(pool, batch.count() * rows, cost, [&](int64_t begin, int64_t end) {
    Block<T> block;
    for_each_group(begin, end, rows, [&](int64_t slice, int64_t low, int64_t high) {
      const T* own = right.at(batch, slice);
      for (int64_t i = low; i < high; ++i) {
        if (block.count == kBlockRows || (block.count && own != block.right)) {
          run(block);
          block.count = 0;
        }
        if (!block.count) block.first = slice * rows + i, block.right = own;
        block.slices[block.count] = slice;
        block.rows[block.count++] = i;
      }
    });
    if (block.count) run(block);
  });
}

// Where each of the block's rows starts in `tensor`.
template <class T, class Element>
[[gnu::noinline]] void find_rows(const Block<T>& block, Batch batch, View<Element> tensor,
                                 Element** starts) {
  Element* slice = nullptr;
  for (int i = 0; i < block.count; ++i) {
    if (!i || block.slices[i] != block.slices[i - 1]) slice = tensor.at(batch, block.slices[i]);
    starts[i] = slice + block.rows[i] * tensor.stride(-2);
  }
}

}  // namespace batchrules
