// 2-d convolution without groups, a vector of a row's places at a time. oneDNN takes a vector of
// channels, which leaves most lanes idle where those are few. All rows are dense.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

// Kept in step with convolution.py.
constexpr int kMostTaps = 128;

// A tile of sums fills the registers: this many output channels, by so many places or taps.
constexpr int kOutputs = 4, kAcross = kVectorBytes == 64 ? 4 : 3;

// Each pair is for the rows, then the columns.
struct Window {
  int64_t stride[2], padding[2], dilation[2];
};

// One task's copy of an image, [C, row phases, column phases, rows, columns]. It is padded, and
// split by position modulo the stride, so that each tap reads adjacent elements. The padding was
// zeroed by the caller, and so were enough columns to end each row on a whole vector.
template <class T>
class Planes {
 public:
  Planes(View<T> all, int64_t task, int64_t height, int64_t width, const Window& window)
      : view_(all), data_(all.at(all.batch(5), task)), window_(window), taps_(height * width) {
    for (int tap = 0; tap < taps_; ++tap) {
      offsets_[tap] = along(0, tap / width * window.dilation[0]) +
                      along(1, tap % width * window.dilation[1]);
    }
  }

  int taps() const { return taps_; }
  int64_t pitch() const { return view_.stride(-2); }
  const T* channel(int64_t c) const { return data_ + c * view_.stride(-5); }
  int64_t offset(int tap) const { return offsets_[tap]; }

  [[gnu::noinline]] void fill(View<const T> image, const T* pixels) {
    const int64_t step = window_.stride[1];
    for (int64_t p = 0; p < window_.stride[0]; ++p) {
      for (int64_t q = 0; q < step; ++q) {
        const Span rows = span(0, p, image.size(-2)), columns = span(1, q, image.size(-1));
        for (int64_t c = 0; c < image.size(-3) && columns.count > 0; ++c) {
          T* to = data_ + c * view_.stride(-5) + p * view_.stride(-4) + q * view_.stride(-3);
          for (int64_t r = 0; r < rows.count; ++r) {
            const int64_t row = rows.source + r * window_.stride[0];
            copy_row(to + (rows.first + r) * pitch() + columns.first,
                     pixels + c * image.stride(-3) + row * image.stride(-2) + columns.source, step,
                     columns.count);
          }
        }
      }
    }
  }

 private:
  // The part of a phase that holds pixels, and the pixel that comes first in it.
  struct Span {
    int64_t first, count, source;
  };

  Span span(int axis, int64_t phase, int64_t size) const {
    const int64_t step = window_.stride[axis], lead = window_.padding[axis] - phase;
    const int64_t first = ceil_div(std::max<int64_t>(lead, 0), step);
    const int64_t end = ceil_div(std::max<int64_t>(lead + size, 0), step);
    return {first, std::min(end, view_.size(axis - 2)) - first, first * step - lead};
  }

  int64_t along(int axis, int64_t position) const {
    const int64_t step = window_.stride[axis];
    return position % step * view_.stride(axis - 4) + position / step * view_.stride(axis - 2);
  }

  static void copy_row(T* to, const T* from, int64_t step, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      const int64_t left = count - i;
      const Vec<T> values = step == 2 ? load_pairs(from + 2 * i, 2 * left - 1).first
                                      : load(Strided<const T>{from + i * step, step}, left);
      store(to + i, values, left);
    }
  }

  View<T> view_;
  T* data_;
  Window window_;
  int taps_;
  int64_t offsets_[kMostTaps];
};

// Calls `run(planes, slice)` for every slice. Each of the `scratch`'s planes has a run of them.
template <class T, class Run>
int for_each_slice(ThreadPool pool, View<T> scratch, int64_t slices, int64_t height, int64_t width,
                   const Window& window, Run run) {
  const int64_t tasks = scratch.size(-6);
  return parallel_for(pool, tasks, INT32_MAX, [&](int64_t begin, int64_t end) {
    Planes<T> planes(scratch, begin, height, width, window);
    for (int64_t i = begin * slices / tasks; i < end * slices / tasks; ++i) run(planes, i);
  });
}

// Calls `run(first, count)` for each tile of output channels, with the count as a constant.
template <class Run>
void for_each_tile(int64_t outputs, Run run) {
  int64_t first = 0;
  for (; first + kOutputs <= outputs; first += kOutputs) {
    run(first, std::integral_constant<int, kOutputs>{});
  }
  if (outputs - first == 3) run(first, std::integral_constant<int, 3>{});
  if (outputs - first == 2) run(first, std::integral_constant<int, 2>{});
  if (outputs - first == 1) run(first, std::integral_constant<int, 1>{});
}

// A vector of a row's places: where it starts in the planes and in the output, and what is left.
struct Place {
  int64_t in_planes, in_output, left;
};

// Calls `run(places, count)` for all the vectors of an output plane, up to `Most` at a time.
template <int Most, class T, class Output, class Run>
void for_each_band(const Planes<T>& planes, const Output& output, Run run) {
  Place places[Most];
  int count = 0;
  for (int64_t row = 0; row < output.size(-2); ++row) {
    for (int64_t j = 0; j < output.size(-1); j += kLanes<T>) {
      const int64_t left = output.size(-1) - j;
      places[count++] = {row * planes.pitch() + j, row * output.stride(-2) + j, left};
      if (count == Most) run(places, std::exchange(count, 0));
    }
  }
  if (count) run(places, count);
}

template <int Outputs, class T>
[[gnu::noinline]] void convolve_tile(T* out, int64_t plane, const Planes<T>& planes,
                                     int64_t channels, const T* weights, const T* biases,
                                     const Place* places, int count) {
  const int64_t depth = channels * planes.taps();
  Vec<T> sums[Outputs][kAcross];
  int64_t starts[kAcross];
#pragma GCC unroll 4
  for (int v = 0; v < kAcross; ++v) {
    starts[v] = places[v < count ? v : 0].in_planes;
    for (int o = 0; o < Outputs; ++o) sums[o][v] = splat(biases[o]);
  }
  for (int64_t c = 0; c < channels; ++c) {
    for (int tap = 0; tap < planes.taps(); ++tap, ++weights) {
      const T* pixels = planes.channel(c) + planes.offset(tap);
      Vec<T> values[kAcross];
#pragma GCC unroll 4
      for (int v = 0; v < kAcross; ++v) values[v] = load(pixels + starts[v]);
#pragma GCC unroll 4
      for (int o = 0; o < Outputs; ++o) {
        const Vec<T> weight = splat(weights[o * depth]);
#pragma GCC unroll 4
        for (int v = 0; v < kAcross; ++v) sums[o][v] = muladd(weight, values[v], sums[o][v]);
      }
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kAcross; ++v) {
    if (v == count) break;
#pragma GCC unroll 4
    for (int o = 0; o < Outputs; ++o) {
      store(out + o * plane + places[v].in_output, sums[o][v], places[v].left);
    }
  }
}

// image [..., C, H, W], and contiguous slices of weight [..., O, C, KH, KW] and of bias [..., O]
// -> out [..., O, rows, columns]
template <class T>
int convolve(ThreadPool pool, View<T> out, View<const T> image, View<const T> weight,
             View<const T> bias, View<T> scratch, const Window& window) {
  const Batch batch = out.batch(3);
  const int64_t channels = image.size(-3), plane = out.stride(-3);
  auto run = [&](Planes<T>& planes, int64_t slice) {
    planes.fill(image, image.at(batch, slice));
    T* results = out.at(batch, slice);
    const T *weights = weight.at(batch, slice), *biases = bias.at(batch, slice);
    for_each_band<kAcross>(planes, out, [&](const Place* places, int count) {
      for_each_tile(out.size(-3), [&](int64_t o, auto outputs) {
        convolve_tile<outputs>(results + o * plane, plane, planes, channels,
                               weights + o * channels * planes.taps(), biases + o, places, count);
      });
    });
  };
  return for_each_slice(pool, scratch, batch.count(), weight.size(-2), weight.size(-1), window,
                        run);
}

// Adds to the weights `first` and on of each output channel, which has `depth` of them.
template <int Outputs, class T>
[[gnu::noinline]] void correlate_tile(T* out, int64_t first, int64_t depth, const Planes<T>& planes,
                                      const T* grads, int64_t plane, const Place* places,
                                      int count) {
  Vec<T> sums[Outputs][kAcross];
  const T* pixels[kAcross];
#pragma GCC unroll 4
  for (int k = 0; k < kAcross; ++k) {
    const uint32_t index = std::min(first + k, depth - 1), taps = planes.taps();
    pixels[k] = planes.channel(index / taps) + planes.offset(index % taps);
    for (int o = 0; o < Outputs; ++o) sums[o][k] = Vec<T>{};
  }
  // The spare lanes of both factors are zero: an infinite pixel there must not count.
  auto add = [&](const Place& place, int64_t left) __attribute__((always_inline)) {
    Vec<T> values[kAcross];
#pragma GCC unroll 4
    for (int k = 0; k < kAcross; ++k) values[k] = load(pixels[k] + place.in_planes, left);
#pragma GCC unroll 4
    for (int o = 0; o < Outputs; ++o) {
      const Vec<T> grad = load(grads + o * plane + place.in_output, left);
#pragma GCC unroll 4
      for (int k = 0; k < kAcross; ++k) sums[o][k] = muladd(grad, values[k], sums[o][k]);
    }
  };
  for (const Place* place = places; place < places + count; ++place) {
    place->left < kLanes<T> ? add(*place, place->left) : add(*place, kLanes<T>);
  }
#pragma GCC unroll 4
  for (int k = 0; k < kAcross; ++k) {
    if (first + k == depth) break;
#pragma GCC unroll 4
    for (int o = 0; o < Outputs; ++o) out[o * depth + first + k] += reduce(sums[o][k], plus);
  }
}

// grad [..., N, O, rows, columns], image [..., N, C, H, W] -> a contiguous out [..., O, C, KH, KW]
template <class T>
int weight_gradient(ThreadPool pool, View<T> out, View<const T> grad, View<const T> image,
                    View<T> scratch, const Window& window) {
  // Short sums are more exact, and their terms stay in the cache.
  constexpr int kBand = 128;
  const Batch batch = out.batch(4);
  const int64_t outputs = out.size(-4), plane = grad.stride(-3);
  auto run = [&](Planes<T>& planes, int64_t slice) {
    const int64_t depth = out.size(-3) * planes.taps();
    T* results = out.at(batch, slice);
    std::fill_n(results, outputs * depth, 0);
    for (int64_t n = 0; n < image.size(-4); ++n) {
      planes.fill(image, image.at(batch, slice) + n * image.stride(-4));
      const T* grads = grad.at(batch, slice) + n * grad.stride(-4);
      for_each_band<kBand>(planes, grad, [&](const Place* places, int count) {
        for_each_tile(outputs, [&](int64_t o, auto tile) {
          for (int64_t first = 0; first < depth; first += kAcross) {
            correlate_tile<tile>(results + o * depth, first, depth, planes, grads + o * plane,
                                 plane, places, count);
          }
        });
      });
    }
  };
  return for_each_slice(pool, scratch, batch.count(), out.size(-2), out.size(-1), window, run);
}

}  // namespace

EXPORT int batchrules_convolution(ThreadPool pool, Tensor out, Tensor image, Tensor weight,
                                  Tensor bias, Tensor scratch, const Window* window) {
  return with_dtype(out, [&](auto t) {
    return convolve<decltype(t)>(pool, out, image, weight, bias, scratch, *window);
  });
}

EXPORT int batchrules_convolution_weight_backward(ThreadPool pool, Tensor out, Tensor grad,
                                                  Tensor image, Tensor scratch,
                                                  const Window* window) {
  return with_dtype(out, [&](auto t) {
    return weight_gradient<decltype(t)>(pool, out, grad, image, scratch, *window);
  });
}

}  // namespace batchrules
