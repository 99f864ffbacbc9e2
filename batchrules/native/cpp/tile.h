// The inner loops of grid_sample: a tile of points, located once and applied to every channel.
// Axis 0 is x, the image's last dim. A point touches a box of 2^D pixels: 2^(D-1) rows of two.
#pragma once

#include <array>

#include "axis.h"
#include "box.h"
#include "call.h"

namespace batchrules {

constexpr int kTilePoints = 256;

// With a pixel's channels side by side and padded to `kPacked`, a row of a box is one run of
// memory. Kept in step with sampling.py.
constexpr int kPacked = 4, kRun = 2 * kPacked;

template <int D, class T>
bool is_packed(View<const T> image) {
  return D == 2 && image.size(-D - 1) == kPacked && image.stride(-D - 1) == 1 &&
         image.size(-1) > 1 && image.stride(-1) == kPacked;
}

template <class T, int D>
class Tile {
  using V = Vec<T>;
  static constexpr int kRows = 1 << (D - 1);

 public:
  static constexpr int kVectors = kTilePoints / kLanes<T>;

  // `image` is the tensor that will be read or added to; its last D dims matter.
  template <class Image>
  Tile(const Image& image, Sampling sampling, Pass pass) : sampling_(sampling), pass_(pass) {
    for (int axis = 0; axis < D; ++axis) {
      sizes_[axis] = image.size(-1 - axis);
      steps_[axis] = sizes_[axis] > 1 ? image.stride(-1 - axis) : 0;
    }
    for (int row = 0; row < kRows; ++row) {
      for (int axis = 1; axis < D; ++axis) row_offsets_[row] += side(2 * row, axis) * steps_[axis];
    }
  }

  int count() const { return count_; }
  int vectors() const { return ceil_div(count_, kLanes<T>); }

  // Takes the points of a grid slice [points, D] from `first` on, as many as fit.
  void locate(const View<const T>& grid, const T* slice, int64_t first) {
    count_ = std::min<int64_t>(kTilePoints, grid.size(-2) - first);
    const int padded = vectors() * kLanes<T>;
    alignas(kVectorBytes) T values[D][kTilePoints];
    read_coordinates(slice + first * grid.stride(-2), grid.stride(-2), grid.stride(-1), values);
    for (int axis = 0; axis < D; ++axis) {
      const Axis<T, D> along(sizes_[axis], sampling_, pass_);
      for (int i = 0; i < padded; i += kLanes<T>) {
        prefetch(slice + (first + count_) * D + axis * padded + i, kLanes<T>);  // If it is dense.
        V coordinates = load(values[axis] + i, count_ - i);
        store(values[axis] + i, along.locate(coordinates, windows_[i / kLanes<T>][axis]));
      }
    }
    for (int i = 0; i < padded; ++i) {
      int64_t offset = 0;
      for (int axis = 0; axis < D; ++axis) offset += int32_t(values[axis][i]) * steps_[axis];
      offsets_[i] = offset;
    }
  }

  // Copies each point's box out of one channel. Moving a row's two pixels as one is what makes
  // this faster than the CPU's gather instruction.
  void gather(const T* __restrict channel) {
    const int padded = vectors() * kLanes<T>;
    const auto rows = row_offsets_;
    auto copy_rows = [&](auto copy) {
      for (int i = 0; i < padded; ++i) {
        const T* box = channel + offsets_[i];
        for (int row = 0; row < kRows; ++row) copy(pixels_[row] + 2 * i, box + rows[row]);
      }
    };
    if (const int64_t step = steps_[0]; step == 1) {
      copy_rows([](T* to, const T* from) { std::memcpy(to, from, 2 * sizeof(T)); });
    } else {
      copy_rows([step](T* to, const T* from) { to[0] = from[0], to[1] = from[step]; });
    }
  }

  // Interpolates what `gather` copied at the v-th vector of points.
  Interpolated<T, D> interpolate(int v) const {
    auto pixel = [&](auto corner) {
      const T* row = pixels_[corner / 2] + 2 * v * kLanes<T>;
      return only_if_used(load_every_other<decltype(corner)::value % 2>(row), v, corner);
    };
    auto weight = [&](int axis, int side) { return windows_[v][axis].weight[side]; };
    return blend_box<T, D>(pixel, weight);
  }

  // Both steps for an image that `is_packed`. For each vector of points it calls
  // `use(v, channel, interpolated)` with the first `channels`, and then `finish(v)`.
  template <class Use, class Finish>
  void interpolate_packed(const T* __restrict image, int64_t channels, Use use,
                          Finish finish) const {
    // The copying runs ahead, so that its misses of the cache overlap with the arithmetic.
    constexpr int kAhead = 2, kSlots = 4;
    alignas(kVectorBytes) T runs[kSlots][kRows][kLanes<T> * kRun];
    const auto rows = row_offsets_;
    for (int v = -kAhead; v < vectors(); ++v) {
      if (const int next = v + kAhead; next < vectors()) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<T>; ++i) {
          const T* box = image + offsets_[next * kLanes<T> + i];
          for (int row = 0; row < kRows; ++row) {
            std::memcpy(runs[next % kSlots][row] + i * kRun, box + rows[row], kRun * sizeof(T));
          }
        }
      }
      if (v < 0) continue;
      V values[kRows][kRun];
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) load_columns(runs[v % kSlots][row], values[row]);
      auto weight = [&](int axis, int side) { return windows_[v][axis].weight[side]; };
#pragma GCC unroll 4
      for (int c = 0; c < kPacked; ++c) {
        if (c == channels) break;
        auto pixel = [&](int corner) {
          return only_if_used(values[corner / 2][corner % 2 * kPacked + c], v, corner);
        };
        use(v, c, blend_box<T, D>(pixel, weight));
      }
      finish(v);
    }
  }

  // Those of the v-th vector of points.
  Boxes<T, D> boxes(int v) const {
    Boxes<T, D> found;
    found.offsets = offsets_ + v * kLanes<T>;
    for (int axis = 0; axis < D; ++axis) {
      std::memcpy(found.weights[axis], windows_[v][axis].weight, sizeof found.weights[axis]);
    }
    for (int corner = 0; corner < 2 * kRows; ++corner) {
      found.corner_offsets[corner] = row_offsets_[corner / 2] + side(corner, 0) * steps_[0];
      const V mask = only_if_used(V(~Mask<V>{}), v, corner);
      std::memcpy(found.is_used[corner], &mask, sizeof mask);
    }
    return found;
  }

  // From a derivative along a window to one with respect to the coordinate.
  V to_coordinate(V derivative, int v, int axis) const {
    if constexpr (D == 3) {  // A point outside gets zero here, even from a NaN gradient.
      for (const Window<T>& window : windows_[v]) {
        derivative = V(Mask<V>(derivative) & (window.is_used[0] | window.is_used[1]));
      }
    }
    return derivative * windows_[v][axis].slope;
  }

  // The transpose of interpolation: spreads each point's `grad` over its box in one channel.
  void scatter(Strided<const T> grad, T* __restrict channel) const {
    alignas(kVectorBytes) T shares[2 * kRows][kTilePoints];
    for (int v = 0; v < vectors(); ++v) {
      const int i = v * kLanes<T>;
      const V whole = load(grad + i, count_ - i);
#pragma GCC unroll 8
      for (int corner = 0; corner < 2 * kRows; ++corner) {
        V share = whole;
        for (int axis = 0; axis < D; ++axis) share *= windows_[v][axis].weight[side(corner, axis)];
        store(shares[corner] + i, only_if_used(share, v, corner));
      }
    }
    for (int i = 0; i < count_; ++i) {
      for (int row = 0; row < kRows; ++row) {
        T* pixel = channel + offsets_[i] + row_offsets_[row];
        pixel[0] += shares[2 * row][i];
        pixel[steps_[0]] += shares[2 * row + 1][i];
      }
    }
  }

  // Copies the tile's share of a [points, D] array into one row per axis.
  void read_coordinates(const T* points, int64_t point_stride, int64_t axis_stride,
                        T (&coordinates)[D][kTilePoints]) const {
    auto read = [&](int64_t to_point, int64_t to_axis) {
      for (int i = 0; i < count_; ++i) {
        for (int axis = 0; axis < D; ++axis) {
          coordinates[axis][i] = points[i * to_point + axis * to_axis];
        }
      }
    };
    // With constant strides the compiler vectorises the usual layout.
    point_stride == D && axis_stride == 1 ? read(D, 1) : read(point_stride, axis_stride);
  }

 private:
  // A mask, because a zero weight would let a NaN through.
  V only_if_used(V x, int v, int corner) const {
    auto bits = Mask<V>(x);
    for (int axis = 0; axis < D; ++axis) bits &= windows_[v][axis].is_used[side(corner, axis)];
    return V(bits);
  }

  Sampling sampling_;
  Pass pass_;
  int count_ = 0;
  int64_t sizes_[D], steps_[D];
  std::array<int64_t, kRows> row_offsets_{};
  int64_t offsets_[kTilePoints];
  Window<T> windows_[kVectors][D];
  alignas(kVectorBytes) T pixels_[kRows][2 * kTilePoints];
};

}  // namespace batchrules
