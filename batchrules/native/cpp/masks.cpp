// Moving elements to and from the places of a mask, row by row. No branch depends on the mask.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

template <class T>
Strided<T> row_of(View<T> view, Batch batch, int64_t slice) {
  return {view.at(batch, slice), view.stride(-1)};
}

// Calls `run(slice, word)`, where the type of `word` is as wide as an element of `out`.
template <class Run>
int for_each_row(ThreadPool pool, Tensor out, int64_t size, Run run) {
  const int64_t slices = View<const char>(out).batch(1).count();
  return parallel_for(pool, slices, size, [&](int64_t begin, int64_t end) {
    for (int64_t slice = begin; slice < end; ++slice) {
      out[1] == sizeof(uint32_t) ? run(slice, uint32_t{}) : run(slice, uint64_t{});
    }
  });
}

template <class T>
void pack(Strided<T> out, int64_t room, Strided<const T> x, Strided<const uint8_t> mask,
          int64_t size) {
  int64_t count = 0;
  for (int64_t i = 0; i < size && count < room; ++i) {
    out[count] = x[i];
    count += mask[i] != 0;
  }
  for (; count < room; ++count) out[count] = 0;
}

// `out` may be `x`. Where the source has run out, `x` stays.
template <class T>
void unpack(Strided<T> out, Strided<const T> x, Strided<const uint8_t> mask, int64_t size,
            Strided<const T> source, int64_t supply) {
  int64_t i = 0;
  for (int64_t count = 0; i < size && count < supply; ++i) {
    const T is_chosen = mask[i] != 0;
    out[i] = (source[count] & -is_chosen) | (x[i] & (is_chosen - 1));
    count += is_chosen;
  }
  for (; i < size; ++i) out[i] = x[i];
}

}  // namespace

// The elements of x [..., N] that mask [..., N] chooses, then zeros -> out [..., M]
EXPORT int batchrules_packed(ThreadPool pool, Tensor out, Tensor x, Tensor mask) {
  const View<const uint8_t> flags(mask);
  return for_each_row(pool, out, flags.size(-1), [&](int64_t slice, auto word) {
    using T = decltype(word);
    const View<T> to(out);
    const Batch batch = to.batch(1);
    pack(row_of(to, batch, slice), to.size(-1), row_of<const T>(x, batch, slice),
         row_of(flags, batch, slice), flags.size(-1));
  });
}

// x [..., N], with those of source [..., M] where mask [..., N] chooses -> out [..., N]
EXPORT int batchrules_unpacked(ThreadPool pool, Tensor out, Tensor x, Tensor mask, Tensor source) {
  const View<const uint8_t> flags(mask);
  return for_each_row(pool, out, flags.size(-1), [&](int64_t slice, auto word) {
    using T = decltype(word);
    const View<const T> from(source);
    const Batch batch = View<T>(out).batch(1);
    unpack(row_of<T>(out, batch, slice), row_of<const T>(x, batch, slice),
           row_of(flags, batch, slice), flags.size(-1), row_of(from, batch, slice), from.size(-1));
  });
}

}  // namespace batchrules
