// Interpolation within the box of 2^D pixels that a point touches. Bit `axis` of a corner's number
// says which of the window's two pixels it is along that axis.
#pragma once

#include <utility>

#include "simd.h"

namespace batchrules {

constexpr int side(int corner, int axis) { return corner >> axis & 1; }

// A vector of interpolated values, and their derivatives along each axis of the window.
template <class T, int D>
struct Interpolated {
  Vec<T> value, derivative[D];
};

// Blends `values` by `weight(axis, side)`, axis by axis. Along the axis `Slope` it takes the
// difference instead, and takes it first: blended pixels are rounded, which in an image with a
// large offset would leave few digits of their difference.
template <class T, int Axis, int Slope = -1, int Corner = 0, class Weight>
Vec<T> blend_corners(const Vec<T>* values, Weight weight) {
  if constexpr (Axis < 0 && Slope < 0) {
    return values[Corner];
  } else if constexpr (Axis < 0) {
    return values[Corner + (1 << Slope)] - values[Corner];
  } else if constexpr (Axis == Slope) {
    return blend_corners<T, Axis - 1, Slope, Corner>(values, weight);
  } else {
    const auto low = blend_corners<T, Axis - 1, Slope, Corner>(values, weight);
    const auto high = blend_corners<T, Axis - 1, Slope, Corner + (1 << Axis)>(values, weight);
    return muladd(low, weight(Axis, 0), high * weight(Axis, 1));
  }
}

template <class T, int D, class Pixel, class Weight, int... Corner, int... Axis>
Interpolated<T, D> blend_box(Pixel pixel, Weight weight, std::integer_sequence<int, Corner...>,
                             std::integer_sequence<int, Axis...>) {
  const Vec<T> values[] = {pixel(std::integral_constant<int, Corner>{})...};
  return {blend_corners<T, D - 1>(values, weight),
          {blend_corners<T, D - 1, Axis>(values, weight)...}};
}

// Interpolates between `pixel(corner)` by `weight(axis, side)`.
template <class T, int D, class Pixel, class Weight>
Interpolated<T, D> blend_box(Pixel pixel, Weight weight) {
  return blend_box<T, D>(pixel, weight, std::make_integer_sequence<int, 1 << D>{},
                         std::make_integer_sequence<int, D>{});
}

// The boxes of one vector of points, for an image whose channels lie side by side in memory. There
// one load reads a vector of channels, which is much faster than gathering a vector of points.
template <class T, int D>
struct Boxes {
  using V = Vec<T>;

  // The channels from `first` on, of which `n` are left, at one of the points.
  Interpolated<T, D> interpolate(const T* first, int64_t n, int point) const {
    auto pixel = [&](int corner) {
      const V values = load(first + offsets[point] + corner_offsets[corner], n);
      return V(Mask<V>(values) & is_used[corner][point]);
    };
    auto weight = [&](int axis, int side) { return splat(weights[axis][side][point]); };
    return blend_box<T, D>(pixel, weight);
  }

  const int64_t* offsets;
  int64_t corner_offsets[1 << D];
  T weights[D][2][kLanes<T>];
  Scalar<Mask<V>> is_used[1 << D][kLanes<T>];
};

}  // namespace batchrules
