"""The links of a program's chain. Each takes any 3-d tensor, and an ``Operands``."""

import math
import random

import torch
import torch.nn.functional as F

POOL = 96
STEPS = {}


class Operands:
    """A step's other arguments: cut from the program's ``weights`` and ``numbers``, which the
    transforms map and differentiate, or chosen by its ``variant``."""

    def __init__(self, weights, numbers, dtype, variant, ops):
        self._weights, self._numbers, self._dtype, self.ops = weights, numbers, dtype, ops
        self._random = random.Random(variant)

    def pick(self, *options):
        return self._random.choice(options)

    def dim(self):
        return self.pick(0, 1, 2)

    def weight(self, *shape):
        return self._cut(self._weights, shape).to(self._dtype)

    def index(self, size, *shape):
        return self._cut(self._numbers, shape) % size

    def distinct(self, size):
        return (self.index(size) + torch.arange(self.pick(1, size))) % size

    def mask(self, *shape):
        return self.index(2, *shape) == 0

    def target(self, x):
        """A copy to write to, which every vmap batches that batches an operand."""
        return x + self._weights.new_zeros(1).to(x.dtype) * self._numbers.new_ones(1)

    def maybe_in_place(self, name, x, *args, **kwargs):
        if self.pick(False, True):
            return getattr(self.target(x), f"{name}_")(*args, **kwargs)
        return getattr(x, name)(*args, **kwargs)

    def _cut(self, pool, shape):
        count = math.prod(shape)
        if count > POOL:
            return pool.repeat(-(-count // POOL))[:count].view(shape)
        return pool.narrow(0, self._random.randint(0, POOL - count), count).view(shape)


def step(function):
    STEPS[function.__name__] = function
    return function


def _with_size(x, dim, size):
    return *x.shape[:dim], size, *x.shape[dim + 1 :]


def _reduced_into(base, reduce, include_self):
    """Eager's gradient of an extreme is wrong where an excluded element ties with it, and its
    tangent is right. The reference takes one for the other, so such elements lie apart."""
    return base + 0.37 if reduce in ("amax", "amin") and not include_self else base


def _square(x, a):
    """Well-conditioned matrices, whose rows need swapping."""
    size = min(*x.shape[1:], 3)
    return x[:, :size, :size].tanh() + 4 * torch.eye(size, dtype=x.dtype).roll(a.pick(0, 1), 0)


@step
def permute(x, a):
    return x.permute(a.pick((0, 2, 1), (1, 0, 2), (2, 1, 0), (1, 2, 0), (2, 0, 1)))


@step
def every_other(x, a):
    return x[(slice(None),) * a.dim() + (slice(None, None, 2),)]


@step
def broadcast(x, a):
    return x.narrow(a.dim(), 0, 1).expand(x.shape)


@step
def pointwise(x, a):
    return a.pick(torch.sin, torch.tanh, torch.relu, F.mish, torch.square, F.silu)(x)


@step
def scale(x, a):
    return x * a.weight(x.size(2)) + 1


@step
def write_in_place(x, a):
    y, other = a.target(x), a.weight(x.size(2))
    return a.pick(
        lambda: y.addcmul_(x, other, value=0.5),
        lambda: y.addcdiv_(x, other.square() + 1),
        lambda: y.lerp_(other, 0.3),
        lambda: y.clamp_(-0.55, 0.65),
        lambda: y.square_(),
        lambda: y.sin_(),
        lambda: y.tril_(),
        lambda: y.cumsum_(1),
        lambda: y.fill_(other[0]),
    )()


@step
def write_through_view(x, a):
    y = a.target(x)
    part = a.pick(y[0], y[:, -1], y.mT[0, ::2])
    a.pick(
        lambda: part.addcmul_(a.weight(*part.shape), a.weight(part.size(1))),
        lambda: part.addmm_(a.weight(part.size(0), 2), a.weight(2, part.size(1)), beta=0.5),
        lambda: part.addr_(a.weight(part.size(0)), a.weight(part.size(1))),
        lambda: part.fill_diagonal_(2),
        lambda: part.index_fill_(1, a.index(part.size(1), 1), -1),
        lambda: part.put_(a.index(part.numel(), 3), a.weight(3), accumulate=True),
        lambda: torch._foreach_mul_([part], [a.weight(*part.shape)]),
    )()
    return y


@step
def write_over_own_operand(x, a):
    """The loop refuses this, unless the tensor has a single row."""
    y = a.target(x).clone(memory_format=torch.contiguous_format)
    y[1:].lerp_(y[:-1], 0.5)
    return y


@step
def windows(x, a):
    y, dim = a.target(x), a.dim()
    length = max(x.size(dim) - 1, 1)
    first, second = (y.narrow(dim, a.index(x.size(dim) - length + 1), length) for _ in range(2))
    first.add_(a.weight())
    a.pick(second, y).mul_(2)
    return a.pick(y, first + second)


@step
def linear(x, a):
    return F.linear(x, a.weight(3, x.size(2)), a.weight(3))


@step
def outer_product(x, a):
    return x[0, :, :1] @ a.weight(1, 3)


@step
def add_product(x, a):
    return a.maybe_in_place("baddbmm", x, x[..., :1], a.weight(len(x), 1, x.size(2)), beta=0)


@step
def bilinear(x, a):
    return F.bilinear(x, x[..., :2].cos(), a.weight(2, x.size(2), min(x.size(2), 2)), a.weight(2))


@step
def convolve(x, a):
    return F.conv1d(x, a.weight(2, x.size(1), a.pick(1, 3)), a.weight(2), a.pick(1, 2), padding=1)


@step
def conv_tbc(x, a):
    return torch.conv_tbc(x, a.weight(a.pick(1, 3), x.size(2), 2), a.weight(2), 1)


@step
def layer_norm(x, a):
    shape = x.shape[a.pick(1, 2) :]
    return a.ops.layer_norm(x, shape, a.weight(*shape), a.weight(*shape))


@step
def group_norm(x, a):
    channels = x.size(1)
    return a.ops.group_norm(x, a.pick(1, channels), a.weight(channels), a.weight(channels))


@step
def batch_norm(x, a):
    channels, training = x.size(1), a.pick(True, True, False)
    mean, var = (a.target(x[0, :, 0].detach().tanh() + 2) for _ in range(2))
    running = a.pick((mean, var), (None, None)) if training else (mean, var)
    y = a.ops.batch_norm(x, *running, a.weight(channels), a.weight(channels), training)
    return y + mean[:, None]


@step
def instance_norm(x, a):
    return a.ops.instance_norm(x, weight=a.weight(x.size(1)), bias=a.weight(x.size(1)))


@step
def weight_norm(x, a):
    dim = a.dim()
    shape = [size if other == dim else 1 for other, size in enumerate(x.shape)]
    return a.ops.weight_norm(x, a.weight(*shape), dim)


@step
def renorm(x, a):
    return a.maybe_in_place("renorm", x, a.pick(1, 2), a.dim(), 1.3)


@step
def cdist(x, a):
    mode = a.pick("use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
    points = x, a.weight(3, x.size(2)) + 0.1
    return a.ops.cdist(*points[:: a.pick(1, -1)], a.pick(1.0, 2.0, 2.0, 3.0), compute_mode=mode)


@step
def pdist(x, a):
    return a.ops.pdist(torch.cat([x[0], a.weight(1, x.size(2))]), a.pick(1.0, 2.0, 3.0))


@step
def grid_sample(x, a):
    image = x[None].repeat(1, 16, 1, 1) if a.pick(0, 0, 1) else x[None]
    # The CPU kernels crash on a grid that is not finite.
    grid = a.weight(1, 2, 3, 2).nan_to_num(0, 0, 0).tanh() * 1.2 + 0.03
    options = {"padding_mode": a.pick("zeros", "border"), "align_corners": a.pick(False, True)}
    return a.ops.grid_sample(image, grid, **options)[0]


@step
def affine_grid(x, a):
    return F.affine_grid(a.weight(1, 2, 3) * x[0, 0, 0], [1, 1, 2, 3], a.pick(False, True))[0]


@step
def attention(x, a):
    heads, length = x[None], x.size(1)
    is_seen = a.mask(length, length) | torch.eye(length, dtype=torch.bool)
    mask = a.pick(None, is_seen, a.weight(length, length))
    key = a.weight(*heads.shape)
    return a.ops.attention(heads, key, heads, mask, is_causal=mask is None and a.pick(False, True))[
        0
    ]


@step
def recurrent(x, a):
    op, gates = a.pick((torch.lstm, 4), (torch.gru, 3), (torch.rnn_tanh, 1))
    shapes = (2 * gates, x.size(2)), (2 * gates, 2), (2 * gates,), (2 * gates,)
    state = a.pick(a.weight(1, x.size(1), 2), torch.zeros(1, x.size(1), 2, dtype=x.dtype))
    weights = [a.weight(*shape) for shape in shapes]
    start = [state, state] if op is torch.lstm else state
    return op(x[:3], start, weights, True, 1, 0.0, True, False, False)[0]


@step
def cumprod(x, a):
    return a.ops.cumprod(x, a.dim())


@step
def scatter_reduce(x, a):
    dim, reduce = a.dim(), a.pick("prod", "prod", "sum", "mean", "amax")
    base = a.weight(*_with_size(x, dim, 2))
    index, include_self = a.index(2, *x.shape), a.pick(False, True)
    base = _reduced_into(base, reduce, include_self)
    return a.ops.scatter_reduce(base, dim, index, x, reduce, include_self=include_self)


@step
def index_reduce(x, a):
    dim, reduce = a.dim(), a.pick("prod", "mean", "amin")
    index, source = a.index(x.size(dim), 3), a.weight(*_with_size(x, dim, 3))
    include_self = a.pick(False, True)
    base = _reduced_into(x, reduce, include_self)
    return a.ops.index_reduce(base, dim, index, source, reduce, include_self=include_self)


@step
def index_add(x, a):
    dim = a.dim()
    source = a.weight(*_with_size(x, dim, 3))
    return a.maybe_in_place("index_add", x, dim, a.index(x.size(dim), 3), source, alpha=2)


@step
def index_copy(x, a):
    dim = a.dim()
    index = a.distinct(x.size(dim))
    return a.maybe_in_place("index_copy", x, dim, index, a.weight(*_with_size(x, dim, len(index))))


@step
def index_fill(x, a):
    dim = a.dim()
    return a.maybe_in_place("index_fill", x, dim, a.index(x.size(dim), 2), a.pick(a.weight(), 0.0))


@step
def look_up(x, a):
    dim = a.dim()
    return a.pick(
        lambda: x.index_select(dim, a.index(x.size(dim), 3)),
        lambda: x.gather(dim, a.index(x.size(dim), *_with_size(x, dim, 2))),
        lambda: x.take(a.index(x.numel(), 2, 3) - 1),
        lambda: x.contiguous().take_along_dim(a.index(x.numel(), 4)),
        lambda: x[:, a.index(x.size(1), 2)],
    )()


@step
def put(x, a):
    return a.maybe_in_place("put", x, a.index(x.numel(), 3), a.weight(3), accumulate=True)


@step
def assign(x, a):
    y = a.target(x)
    if a.pick(False, True):
        y[a.mask(*x.shape[:2])] = a.weight(x.size(2))
    else:
        index = a.distinct(x.size(1))
        y[:, index] = a.weight(len(index), x.size(2))
    return y


@step
def masked(x, a):
    name, values = a.pick(("masked_fill", a.weight()), ("masked_scatter", a.weight(x.numel())))
    return a.maybe_in_place(name, x, a.mask(*x.shape[1:]), values)


@step
def scatter_part(x, a):
    dim = a.dim()
    part = a.weight(*_with_size(x, dim, 1))
    return a.pick(x.select_scatter(part.squeeze(dim), dim, -1), x.slice_scatter(part, dim, -1))


@step
def embedding(x, a):
    return F.embedding(a.index(x.size(1), 2, 2), x[0])


@step
def padded_embedding(x, a):
    return F.embedding(a.index(x.size(1), 2, 2), x[0], padding_idx=0)


@step
def embedding_bag(x, a):
    return F.embedding_bag(a.index(x.size(1), 2, 3), x[0], mode=a.pick("sum", "mean", "max"))


@step
def segment_reduce(x, a):
    first = a.index(len(x) - 1) + 1 if len(x) > 1 else None
    lengths = torch.tensor([1]) if first is None else torch.stack([first, len(x) - first])
    return torch.segment_reduce(x, a.pick("sum", "mean"), lengths=lengths)


@step
def one_hot(x, a):
    return x * F.one_hot(a.index(x.size(2), x.size(1)), x.size(2))


@step
def quantile(x, a):
    q = a.pick(0.3, (a.index(8, 2).to(x.dtype) + 0.5) / 8)
    return x.quantile(q, a.dim())


@step
def histogram(x, a):
    return x + x.detach().histc(x.size(2), -2.1, 2.2)


@step
def loss(x, a):
    rows, other = x[0], a.weight(*x.shape[1:])
    reduction = a.pick("none", "mean", "sum")
    return a.pick(
        lambda: F.mse_loss(rows, other, reduction=reduction),
        lambda: F.huber_loss(rows, other, reduction=reduction),
        lambda: F.soft_margin_loss(rows, other.detach().sign(), reduction=reduction),
        lambda: F.multi_margin_loss(rows, a.index(x.size(2), x.size(1)), reduction=reduction),
        lambda: F.cross_entropy(rows, a.index(x.size(2), x.size(1)), reduction=reduction),
    )()


@step
def unfold(x, a):
    dim = a.dim()
    return x.unfold(dim, min(x.size(dim), 2), 1).sin().sum(-1)


@step
def resample(x, a):
    return a.pick(
        lambda: F.interpolate(x, 3, mode=a.pick("nearest-exact", "linear")),
        lambda: F.avg_pool2d(x, 2, 1, 1),
        lambda: F.max_pool2d(x[None], 2, 1, 1)[0],
        lambda: F.pad(x, (1, 0), "replicate"),
    )()


@step
def rearrange(x, a):
    return a.pick(
        lambda: x.triu(),
        lambda: x.roll(1, 1),
        lambda: torch.column_stack([x[0], a.weight(x.size(1))]),
        lambda: x[None].to(memory_format=torch.channels_last, copy=True)[0],
        lambda: torch.nn.utils.rnn.pad_sequence([x[0], x[0, :1]]),
        lambda: torch.vander(x[0, 0].detach(), 3) * a.weight(3),
        lambda: F.rrelu(x),
    )()


@step
def solve(x, a):
    matrices = _square(x, a)
    return a.ops.solve(matrices, a.weight(len(x), matrices.size(1), 2))


@step
def determinant(x, a):
    return a.pick(a.ops.det, a.ops.log_abs_det)(_square(x, a))


@step
def factorize(x, a):
    return torch.linalg.lu(_square(x, a))[a.pick(1, 2)]


@step
def stft(x, a):
    signals = F.pad(x[0], (2, 2))
    spectra = torch.stft(signals, 4, 1, window=a.weight(4), center=False, return_complex=True)
    return spectra.real + spectra.imag
