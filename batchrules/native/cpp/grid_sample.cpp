// Bilinear and trilinear grid_sample. Outputs are contiguous.
//
//   image [..., C, (depth,) height, width]   grid [..., points, D]   samples [..., C, points]
#include "tile.h"

namespace batchrules {
namespace {

// Calls `run(tile, slice, first point)` for every tile of every slice, in parallel.
template <class T, int D, class Run>
int for_each_tile(ThreadPool pool, Batch batch, View<const T> image, View<const T> grid,
                  Sampling sampling, Pass pass, Run run) {
  const int64_t points = grid.size(-2), tiles = ceil_div(points, kTilePoints);
  const int64_t cost = std::min<int64_t>(points, kTilePoints) * image.size(-D - 1) << D;
  return parallel_for(pool, batch.count() * tiles, cost, [&](int64_t begin, int64_t end) {
    Tile<T, D> tile(image, sampling, pass);
    for_each_group(begin, end, tiles, [&](int64_t slice, int64_t first_tile, int64_t end_tile) {
      for (int64_t index = first_tile; index < end_tile; ++index) {
        tile.locate(grid, grid.at(batch, slice), index * kTilePoints);
        run(tile, slice, index * kTilePoints);
      }
    });
  });
}

// Calls `run(boxes, v, first channel, channels)` for each vector of points by vector of channels.
template <class T, int D, class Run>
void for_each_square(const Tile<T, D>& tile, int64_t channels, Run run) {
  for (int v = 0; v < tile.vectors(); ++v) {
    const Boxes<T, D> boxes = tile.boxes(v);
    int64_t c = 0;
    for (; c + kLanes<T> <= channels; c += kLanes<T>) run(boxes, v, c, kLanes<T>);
    if (c < channels) run(boxes, v, c, channels - c);
  }
}

// With fewer channels, too many lanes would be idle.
template <int D, class T>
bool has_channels_last(View<const T> image) {
  return image.stride(-D - 1) == 1 && image.size(-D - 1) >= 8;
}

template <class T, int D>
int sample(ThreadPool pool, View<T> out, View<const T> image, View<const T> grid,
           Sampling sampling) {
  const Batch batch = out.batch(2);
  const int64_t channels = out.size(-2), points = out.size(-1);
  auto by_points = [&](Tile<T, D>& tile, int64_t slice, int64_t first) __attribute__((flatten)) {
    const T* pixels = image.at(batch, slice);
    for (int64_t c = 0; c < channels; ++c) {
      tile.gather(pixels + c * image.stride(-D - 1));
      T* samples = out.at(batch, 0) + (slice * channels + c) * points;
      for (int v = 0; v < tile.vectors(); ++v) {
        const int64_t i = first + v * kLanes<T>;
        store(samples + i, tile.interpolate(v).value, points - i);
      }
    }
  };
  auto by_channels = [&](Tile<T, D>& tile, int64_t slice, int64_t first) __attribute__((flatten)) {
    const T* pixels = image.at(batch, slice);
    T* samples = out.at(batch, 0) + slice * channels * points;
    for_each_square(tile, channels, [&](const Boxes<T, D>& boxes, int v, int64_t c, int64_t left) {
      Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) square[i] = boxes.interpolate(pixels + c, left, i).value;
      transpose(square);
      const int64_t i = first + v * kLanes<T>;
      for (int k = 0; k < left; ++k) store(samples + (c + k) * points + i, square[k], points - i);
    });
  };
  auto by_runs = [&](Tile<T, D>& tile, int64_t slice, int64_t first) __attribute__((flatten)) {
    T* samples = out.at(batch, 0) + slice * channels * points + first;
    auto write = [&](int v, int c, const Interpolated<T, D>& here) {
      T* to = samples + c * points + v * kLanes<T>;
      prefetch(to + tile.count(), kLanes<T>);
      store(to, here.value, tile.count() - v * kLanes<T>);
    };
    tile.interpolate_packed(image.at(batch, slice), channels, write, [](int) {});
  };
  if (is_packed<D>(image)) {
    return for_each_tile<T, D>(pool, batch, image, grid, sampling, Pass::kForward, by_runs);
  }
  return has_channels_last<D>(image)
             ? for_each_tile<T, D>(pool, batch, image, grid, sampling, Pass::kForward, by_channels)
             : for_each_tile<T, D>(pool, batch, image, grid, sampling, Pass::kForward, by_points);
}

// Writes `totals`, one row for each axis, to `count` points of a grid.
template <class T, int D>
void write_coordinates(T* points, int count, const T (&totals)[D][kTilePoints]) {
  for (int i = 0; i < count; ++i) {
    for (int axis = 0; axis < D; ++axis) points[i * D + axis] = totals[axis][i];
  }
}

// The derivatives of this many channels at a tile's points are kept on the stack.
constexpr int kKeptChannels = 8;

// The grid's gradient where slices differ in their cotangent alone, as in a Jacobian. A tile's
// derivatives are found once, and serve a run of `sharing` slices.
template <class T, int D>
int shared_grid_gradient(ThreadPool pool, View<T> out, View<const T> grad, View<const T> image,
                         View<const T> grid, Sampling sampling, int64_t sharing) {
  const Batch batch = out.batch(2);
  const int64_t channels = grad.size(-2), points = grad.size(-1);
  const int64_t tiles = ceil_div(points, kTilePoints);
  const int64_t cost = std::min<int64_t>(points, kTilePoints) * channels;
  auto run = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    Tile<T, D> tile(image, sampling, Pass::kBackward);
    Vec<T> derivatives[Tile<T, D>::kVectors][kKeptChannels][D];
    alignas(kVectorBytes) T totals[D][kTilePoints];
    for_each_group(begin, end, sharing, [&](int64_t group, int64_t low, int64_t high) {
      const int64_t start = group / tiles * sharing, first = group % tiles * kTilePoints;
      tile.locate(grid, grid.at(batch, start), first);
      for (int c = 0; c < channels; ++c) {
        tile.gather(image.at(batch, start) + c * image.stride(-D - 1));
        for (int v = 0; v < tile.vectors(); ++v) {
          std::copy_n(tile.interpolate(v).derivative, D, derivatives[v][c]);
        }
      }
      for (int64_t slice = start + low; slice < start + high; ++slice) {
        const Strided<const T> grads{grad.at(batch, slice), grad.stride(-1)};
        for (int v = 0; v < tile.vectors(); ++v) {
          const int64_t i = first + v * kLanes<T>;
          Vec<T> sums[D] = {};
          for (int c = 0; c < channels; ++c) {
            const Strided<const T> channel{grads.data + c * grad.stride(-2), grads.stride};
            const Vec<T> weight = load(channel + i, points - i);
            for (int axis = 0; axis < D; ++axis) {
              sums[axis] = muladd(weight, derivatives[v][c][axis], sums[axis]);
            }
          }
          for (int axis = 0; axis < D; ++axis) {
            store(totals[axis] + v * kLanes<T>, tile.to_coordinate(sums[axis], v, axis));
          }
        }
        write_coordinates(out.at(batch, 0) + (slice * points + first) * D, tile.count(), totals);
      }
    });
  };
  return parallel_for(pool, batch.count() * tiles, cost, run);
}

// A tile's cotangents, and for each of its points the sum over the channels of cotangent times
// derivative. Each `by_` method finds those sums from one layout of the image.
template <class T, int D>
struct TileGradient {
  using V = Vec<T>;

  V cotangents(int64_t c, int v) const {
    const int i = v * kLanes<T>;
    const Strided<const T> channel{grads + c * grad.stride(-2), grad.stride(-1)};
    prefetch(channel.data + tile.count() + i, kLanes<T>);
    return load(channel + i, tile.count() - i);
  }

  void finish(int axis, int v, V sum) {
    store(totals[axis] + v * kLanes<T>, tile.to_coordinate(sum, v, axis));
  }

  void by_points(const T* pixels, int64_t plane) {
    for (int64_t c = 0; c < channels; ++c) {
      tile.gather(pixels + c * plane);
      for (int v = 0; v < tile.vectors(); ++v) {
        const V weight = cotangents(c, v);
        const Interpolated<T, D> here = tile.interpolate(v);
        for (int axis = 0; axis < D; ++axis) {
          T* total = totals[axis] + v * kLanes<T>;
          const V sum = muladd(weight, here.derivative[axis], c == 0 ? V{} : load(total));
          c + 1 < channels ? store(total, sum) : finish(axis, v, sum);
        }
      }
    }
  }

  void by_channels(const T* pixels) {
    V sums[D][kLanes<T>] = {};
    for_each_square(tile, channels, [&](const auto& boxes, int v, int64_t c, int64_t left) {
      V square[kLanes<T>];
      for (int k = 0; k < kLanes<T>; ++k) square[k] = k < left ? cotangents(c + k, v) : V{};
      transpose(square);
      for (int i = 0; i < kLanes<T>; ++i) {
        const Interpolated<T, D> here = boxes.interpolate(pixels + c, left, i);
        for (int axis = 0; axis < D; ++axis) {
          sums[axis][i] = muladd(square[i], here.derivative[axis], c > 0 ? sums[axis][i] : V{});
        }
      }
      if (c + left < channels) return;
      for (int axis = 0; axis < D; ++axis) finish(axis, v, sum_each(sums[axis]));
    });
  }

  void by_runs(const T* pixels) {
    V sums[D] = {};
    auto add = [&](int v, int c, const Interpolated<T, D>& here) {
      const V weight = cotangents(c, v);
      for (int axis = 0; axis < D; ++axis) {
        sums[axis] = muladd(weight, here.derivative[axis], sums[axis]);
      }
    };
    tile.interpolate_packed(pixels, channels, add, [&](int v) {
      for (int axis = 0; axis < D; ++axis) finish(axis, v, std::exchange(sums[axis], V{}));
    });
  }

  Tile<T, D>& tile;
  View<const T> grad;
  const T* grads;
  int64_t channels;
  T (&totals)[D][kTilePoints];
};

template <class T, int D>
int grid_gradient(ThreadPool pool, View<T> out, View<const T> grad, View<const T> image,
                  View<const T> grid, Sampling sampling) {
  const Batch batch = out.batch(2);
  const int64_t channels = grad.size(-2), points = grad.size(-1);
  const int64_t sharing = std::min(image.sharing(batch), grid.sharing(batch));
  if (sharing > 1 && channels <= kKeptChannels) {
    return shared_grid_gradient<T, D>(pool, out, grad, image, grid, sampling, sharing);
  }
  auto run = [&](Tile<T, D>& tile, int64_t slice, int64_t first) __attribute__((flatten)) {
    alignas(kVectorBytes) T totals[D][kTilePoints];
    const T *pixels = image.at(batch, slice), *grads = grad.at(batch, slice);
    TileGradient<T, D> gradient{tile, grad, grads + first * grad.stride(-1), channels, totals};
    if (is_packed<D>(image)) {
      gradient.by_runs(pixels);
    } else if (has_channels_last<D>(image)) {
      gradient.by_channels(pixels);
    } else {
      gradient.by_points(pixels, image.stride(-D - 1));
    }
    write_coordinates(out.at(batch, 0) + (slice * points + first) * D, tile.count(), totals);
  };
  return for_each_tile<T, D>(pool, batch, image, grid, sampling, Pass::kBackward, run);
}

// The derivative of the samples as the grid moves along `step`.
template <class T, int D>
int tangent(ThreadPool pool, View<T> out, View<const T> image, View<const T> grid,
            View<const T> step, Sampling sampling) {
  const Batch batch = out.batch(2);
  const int64_t channels = out.size(-2), points = out.size(-1);
  auto run = [&](Tile<T, D>& tile, int64_t slice, int64_t first) __attribute__((flatten)) {
    alignas(kVectorBytes) T moves[D][kTilePoints] = {};
    const T* steps = step.at(batch, slice) + first * step.stride(-2);
    tile.read_coordinates(steps, step.stride(-2), step.stride(-1), moves);
    for (int v = 0; v < tile.vectors(); ++v) {
      for (int axis = 0; axis < D; ++axis) {
        T* move = moves[axis] + v * kLanes<T>;
        store(move, tile.to_coordinate(load(move), v, axis));
      }
    }
    const T* pixels = image.at(batch, slice);
    for (int64_t c = 0; c < channels; ++c) {
      tile.gather(pixels + c * image.stride(-D - 1));
      T* results = out.at(batch, 0) + (slice * channels + c) * points;
      for (int v = 0; v < tile.vectors(); ++v) {
        const Interpolated<T, D> here = tile.interpolate(v);
        Vec<T> sum{};
        for (int axis = 0; axis < D; ++axis) {
          sum = muladd(here.derivative[axis], load(moves[axis] + v * kLanes<T>), sum);
        }
        const int64_t i = first + v * kLanes<T>;
        store(results + i, sum, points - i);
      }
    }
  };
  return for_each_tile<T, D>(pool, batch, image, grid, sampling, Pass::kBackward, run);
}

// Points may land on the same pixel, so a task is a whole channel of `out`. Where `out` has a
// leading dim of size 1 and the others do not, it gets the sum over the `summed` slices.
template <class T, int D>
int image_gradient(ThreadPool pool, View<T> out, View<const T> grad, View<const T> grid,
                   const int64_t* summed_sizes, Sampling sampling) {
  const Batch batch = out.batch(D + 1), summed{batch.ndim, summed_sizes};
  const int64_t channels = grad.size(-2), points = grad.size(-1), pixels = out.stride(-D - 1);
  const int64_t cost = pixels + (summed.count() * points << D);
  return parallel_for(pool, batch.count() * channels, cost, [&](int64_t begin, int64_t end) {
    Tile<T, D> tile(out, sampling, Pass::kBackward);
    for_each_group(begin, end, channels, [&](int64_t slice, int64_t low, int64_t high) {
      T* image = out.at(batch, slice);
      std::fill(image + low * pixels, image + high * pixels, 0);
      for (int64_t term = 0; term < summed.count(); ++term) {
        const T* coordinates = grid.at(batch, slice) + grid.offset(summed, term);
        const T* grads = grad.at(batch, slice) + grad.offset(summed, term);
        for (int64_t first = 0; first < points; first += kTilePoints) {
          tile.locate(grid, coordinates, first);
          for (int64_t c = low; c < high; ++c) {
            const Strided<const T> channel_grads{grads + c * grad.stride(-2), grad.stride(-1)};
            tile.scatter(channel_grads + first, image + c * pixels);
          }
        }
      }
    });
  });
}

// Calls `kernel` with a float or a double, and with the grid's last size as a constant.
template <class Kernel>
int with_grid_type(Tensor grid, Kernel kernel) {
  return with_dtype(grid, [&](auto t) {
    return View<decltype(t)>(grid).size(-1) == 2 ? kernel(t, std::integral_constant<int, 2>{})
                                                 : kernel(t, std::integral_constant<int, 3>{});
  });
}

}  // namespace

EXPORT int batchrules_grid_sample(ThreadPool pool, Tensor out, Tensor image, Tensor grid,
                                  Padding padding, int64_t align_corners) {
  return with_grid_type(grid, [&](auto t, auto d) {
    return sample<decltype(t), d>(pool, out, image, grid, {padding, align_corners != 0});
  });
}

EXPORT int batchrules_grid_sample_grid_backward(ThreadPool pool, Tensor out, Tensor grad,
                                                Tensor image, Tensor grid, Padding padding,
                                                int64_t align_corners) {
  return with_grid_type(grid, [&](auto t, auto d) {
    return grid_gradient<decltype(t), d>(pool, out, grad, image, grid,
                                         {padding, align_corners != 0});
  });
}

EXPORT int batchrules_grid_sample_tangent(ThreadPool pool, Tensor out, Tensor image, Tensor grid,
                                          Tensor step, Padding padding, int64_t align_corners) {
  return with_grid_type(grid, [&](auto t, auto d) {
    return tangent<decltype(t), d>(pool, out, image, grid, step, {padding, align_corners != 0});
  });
}

EXPORT int batchrules_grid_sample_image_backward(ThreadPool pool, Tensor out, Tensor grad,
                                                 Tensor grid, const int64_t* summed_sizes,
                                                 Padding padding, int64_t align_corners) {
  return with_grid_type(grid, [&](auto t, auto d) {
    return image_gradient<decltype(t), d>(pool, out, grad, grid, summed_sizes,
                                          {padding, align_corners != 0});
  });
}

}  // namespace batchrules
