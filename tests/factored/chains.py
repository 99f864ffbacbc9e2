"""The steps of a random program. Each takes a tensor, a source of choices, and the live tensors.

A step makes the same choices for factored and for dense tensors, since it looks only at shapes.
"""

import torch

STEPS = {}


def step(function):
    STEPS[function.__name__] = function
    return function


def dim_of(x, rng, extra=0):
    ndim = max(x.dim() + extra, 1)
    return rng.choice([0, rng.randrange(-ndim, ndim)])


def dims_of(x, rng):
    some = rng.sample(range(x.dim()), rng.randint(0, x.dim()))
    return rng.choice([[0], list(range(1, x.dim())), [-1], some])


def numbers(rng, shape, dtype):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    values = torch.rand(shape, generator=generator, dtype=torch.float64) + 0.5
    return (values * (torch.randint(2, shape, generator=generator) * 2 - 1)).to(dtype)


def operand(x, rng, pool):
    """A number, or a tensor that broadcasts against ``x``."""
    cut = rng.randint(0, x.dim())
    alike = [other for other in pool if other.shape == x.shape] or [x]
    return rng.choice(
        [
            lambda: rng.choice([2, -0.5, 0.25]),
            lambda: numbers(rng, (*x.shape[:1], *[1] * (x.dim() - 1)), x.dtype),
            lambda: numbers(rng, (*x.shape[:cut], *[1] * (x.dim() - cut)), x.dtype),
            lambda: numbers(rng, x.shape[1:], x.dtype),
            lambda: numbers(rng, x.shape[cut:], x.dtype),
            lambda: rng.choice(alike),
            lambda: rng.choice(alike),
            lambda: x[0] if x.dim() else x,
        ]
    )()


def per_sample_mask(x, rng):
    return numbers(rng, x.shape[:1], x.dtype) > 0


@step
def flatten(x, rng, pool):
    return x.flatten(*rng.choice([(1,), (1,), (0, 1), (0,), (-2,)]))


@step
def unflatten(x, rng, pool):
    dim = dim_of(x, rng)
    size = x.size(dim)
    return x.unflatten(
        dim, (rng.choice([n for n in range(1, size + 1) if not size % n] or [1]), -1)
    )


@step
def reshape(x, rng, pool):
    return x.reshape(rng.choice([*(other.shape for other in pool), (2, -1), (-1, 3)]))


@step
def permute(x, rng, pool):
    return rng.choice([lambda: x.mT, lambda: x.permute(rng.sample(range(x.dim()), x.dim()))])()


@step
def narrow(x, rng, pool):
    dim = dim_of(x, rng)
    start, stop = sorted(rng.randint(0, x.size(dim)) for _ in range(2))
    return x.movedim(dim, 0)[start : stop + 1 : rng.choice([1, 1, 1, 2])].movedim(0, dim)


@step
def select(x, rng, pool):
    dim = dim_of(x, rng)
    return x.select(dim, rng.randint(0, max(x.size(dim) - 1, 0)))


@step
def odd_view(x, rng, pool):
    dim = dim_of(x, rng)
    return rng.choice(
        [
            lambda: x.unsqueeze(dim),
            lambda: x.unsqueeze(0).expand(2, *x.shape).movedim(0, dim),
            lambda: x.diagonal(0, dim, -1),
            lambda: x.unfold(dim, 2, rng.randint(1, 2)),
            lambda: x.chunk(2, dim)[-1],
            lambda: x.detach().squeeze(),
            lambda: x.data,
        ]
    )()


@step
def copy(x, rng, pool):
    contiguous = torch.contiguous_format
    return rng.choice([x.clone, x.contiguous, lambda: x.clone(memory_format=contiguous)])()


@step
def arithmetic(x, rng, pool):
    y = operand(x, rng, pool)
    return rng.choice([lambda: x * y, lambda: y * x, lambda: x + y, lambda: y - x, lambda: x - y])()


@step
def divide(x, rng, pool):
    shape = rng.choice([x.shape[1:], (*x.shape[:1], *[1] * (x.dim() - 1))])
    return x / numbers(rng, shape, x.dtype)


@step
def unary(x, rng, pool):
    return rng.choice([x.neg, x.abs, x.square, x.nan_to_num, x.sin, lambda: 0 + x])()


@step
def choose(x, rng, pool):
    mask = per_sample_mask(x, rng).view(-1, *[1] * (x.dim() - 1))
    y = rng.choice([0, operand(x, rng, pool)])
    return rng.choice([lambda: torch.where(mask, x, y), lambda: x.masked_fill(mask, 0)])()


@step
def reduce(x, rng, pool):
    function = rng.choice([torch.sum, torch.mean, torch.linalg.vector_norm])
    return function(x, dim=dims_of(x, rng), keepdim=rng.random() < 0.5)


@step
def variance(x, rng, pool):
    return x.var(dim_of(x, rng), correction=0)


@step
def contract(x, rng, pool):
    dim, count = dim_of(x, rng), rng.choice([1, 3, 60])
    flat = x.flatten(1)
    alike = rng.choice([y.flatten(1) for y in [x, *pool] if y.shape[1:] == x.shape[1:]])
    return rng.choice(
        [
            lambda: torch.einsum("b,b...->...", numbers(rng, x.shape[:1], x.dtype), x),
            lambda: torch.tensordot(x, numbers(rng, (x.size(dim), count), x.dtype), ([dim], [0])),
            lambda: numbers(rng, (count, x.size(-2)), x.dtype) @ x,
            lambda: flat @ numbers(rng, flat.shape[1:], x.dtype),
            lambda: flat @ alike.T,
            lambda: torch.einsum("bi,bi->b", flat, alike),
            lambda: x.flatten(2) @ x.flatten(2).mT,
            lambda: x.flatten() @ x.flatten(),
        ]
    )()


@step
def join(x, rng, pool):
    dim = dim_of(x, rng) % max(x.dim(), 1)
    rest = x.shape[:dim], x.shape[dim + 1 :]
    fitting = [
        y for y in pool if y.dim() == x.dim() and (y.shape[:dim], y.shape[dim + 1 :]) == rest
    ]
    others = [*fitting, x, numbers(rng, x.shape, x.dtype), torch.zeros_like(x)]
    pieces = rng.sample([x, *rng.choices(others, k=2)], rng.randint(2, 3))
    return rng.choice([torch.cat, torch.cat, torch.stack])(pieces, dim)


@step
def flat_vector(x, rng, pool):
    alike = [y.flatten(1) for y in pool if y.dim() > 1 and y.shape[:1] == x.shape[:1]]
    return torch.cat(rng.sample(alike, min(3, len(alike))), 1)


@step
def pick(x, rng, pool):
    dim = dim_of(x, rng)
    index = torch.tensor(rng.choices(range(x.size(dim) + (rng.random() < 0.1)) or [0], k=4))
    mask = per_sample_mask(x, rng)
    return rng.choice([lambda: x.index_select(dim, index), lambda: x[index], lambda: x[mask]])()


@step
def respelt(x, rng, pool):
    dim, y = dim_of(x, rng), rng.choice([y for y in [x, *pool] if y.shape == x.shape])
    index = torch.tensor(rng.choices(range(2), k=len(x)))
    return rng.choice(
        [
            lambda: x.renorm(2, dim, 0.5),
            lambda: x.renorm_(2, dim, 0.5),
            lambda: x.flip(dim),
            lambda: x.roll(1, dim),
            lambda: numbers(rng, (2, *x.shape[1:]), x.dtype).index_add(0, index, x),
            lambda: torch.dist(x, y),
            lambda: torch.cosine_similarity(x, y[:1], dim, eps=1e-3),
            lambda: torch.cdist(x.flatten(1)[:9], y.flatten(1)[:9]),
            lambda: torch._foreach_sub([x, y], [y, x], alpha=2)[1],
            lambda: x.isfinite().to(x.dtype),
        ]
    )()


@step
def write(x, rng, pool):
    y = operand(x, rng, pool)
    if isinstance(y, torch.Tensor) and y is not x:
        y = y.clone()  # What a write does to an operand that overlaps its target is undefined.
    return rng.choice([x.mul_, x.mul_, x.add_, x.sub_, x.copy_])(y)


@step
def write_unary(x, rng, pool):
    return rng.choice([x.neg_, x.abs_, x.zero_, x.square_, x.sin_, lambda: x.div_(2)])()


@step
def write_samples(x, rng, pool):
    where = rng.choice([per_sample_mask(x, rng), 0, -1, slice(1, 3), slice(None, None, 2), [1, 0]])
    y = rng.choice([0, operand(x[where], rng, pool)])
    y = y.clone() if isinstance(y, torch.Tensor) else y
    if rng.random() < 0.5:
        x[where] *= y
    else:
        x[where] = y
    return x


@step
def restride(x, rng, pool):
    return rng.choice([lambda: x.transpose_(0, -1), lambda: x.unsqueeze_(1), x.squeeze_])()
