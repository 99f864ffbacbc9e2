"""The sampling, distance and GRU workloads as a JAX user would write them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.scipy.ndimage import map_coordinates
from torch.utils._pytree import tree_map

from tools.benchmark.workloads import Workload


def jitted(name: str, job: Workload) -> Callable[[], Any] | None:
    """Runs ``jit(vmap(f))`` on the job's arguments, and gives tensors that share its results."""
    if name not in PER_SAMPLE:
        return None
    mapped = jax.jit(jax.vmap(PER_SAMPLE[name], job.in_dims))
    args = tree_map(lambda tensor: jnp.asarray(tensor.numpy()), job.args)

    def run() -> Any:
        result = tree_map(torch.from_dlpack, jax.block_until_ready(mapped(*args)))
        return {key: result[key] for key in args[0]} if isinstance(result, dict) else result

    return run


def _sample(image, grid, align_corners=False):
    """Bilinear, from one image of (channels, height, width)."""
    sizes = np.array(image.shape[:0:-1])
    pixels = (grid + 1) / 2 * (sizes - 1) if align_corners else ((grid + 1) * sizes - 1) / 2
    return jax.vmap(lambda plane: map_coordinates(plane, [pixels[..., 1], pixels[..., 0]], 1))(
        image
    )


def _affine_grid(theta, side):
    centres = (2 * np.arange(side) + 1) / side - 1
    return np.stack([*np.meshgrid(centres, centres), np.ones((side, side))], -1) @ theta.T


def _linear(params, name, x):
    return params[f"{name}.weight"] @ x + params[f"{name}.bias"]


def _cross_entropy(logits, label):
    return -jax.nn.log_softmax(logits)[label]


def _spatial_transformer(params, image, label):
    def network(name, x):
        features = jax.lax.conv(x[None], params[f"{name}.0.weight"], (2, 2), "VALID")[0]
        features = jax.nn.relu(features + params[f"{name}.0.bias"][:, None, None])
        return _linear(params, f"{name}.3", features.ravel())

    theta = jnp.eye(2, 3) + 0.1 * network("locate", image).reshape(2, 3)
    return _cross_entropy(network("head", _sample(image, _affine_grid(theta, 28))), label)


def _warp(grid, image, target):
    return jnp.square(_sample(image[0], grid) - target).mean()


def _triplane(points, planes, decoder):
    grids = jnp.stack([points[:, :2], points[:, 1:], points[:, ::2]])
    features = jax.vmap(lambda plane, grid: _sample(plane, grid, True))(planes, grids).sum(0)
    return jax.nn.sigmoid(decoder @ features).mean()


def _patch(theta, image):
    return _sample(image[0], _affine_grid(theta, 12)).ravel()


def _euclidean(a, b):
    return jnp.linalg.norm(a[:, None] - b, axis=-1)


def _euclidean_by_matmul(a, b):
    return jnp.sqrt(jnp.maximum((a * a).sum(-1)[:, None] + (b * b).sum(-1) - 2 * a @ b.T, 0))


def _chamfer(cloud, template):
    distances = jnp.abs(cloud[:, None] - template).sum(-1)
    return distances.min(0).mean() + distances.min(1).mean()


def _mmd(x, reference):
    first, second = np.triu_indices(len(x), 1)
    within = jnp.exp(-jnp.square(jnp.linalg.norm(x[first] - x[second], axis=-1)) / 16).mean()
    return within - 2 * jnp.exp(-jnp.square(_euclidean_by_matmul(x, reference)) / 16).mean()


def _knn(query, bank):
    return jax.nn.logsumexp(-_euclidean_by_matmul(query[None], bank)[0])


def _trilateration(cotangent, tags, anchors):
    return jax.vjp(lambda tags: _euclidean(tags, anchors), tags)[1](cotangent)[0]


def _gru(params, xs, label):
    def step(state, from_input):
        from_state = params["rnn.weight_hh_l0"] @ state + params["rnn.bias_hh_l0"]
        (r1, z1, n1), (r2, z2, n2) = jnp.split(from_input, 3), jnp.split(from_state, 3)
        keep = jax.nn.sigmoid(z1 + z2)
        return (1 - keep) * jnp.tanh(n1 + jax.nn.sigmoid(r1 + r2) * n2) + keep * state, None

    from_inputs = xs @ params["rnn.weight_ih_l0"].T + params["rnn.bias_ih_l0"]
    last, _ = jax.lax.scan(step, jnp.zeros(from_inputs.shape[1] // 3), from_inputs)
    return _cross_entropy(_linear(params, "head", last), label)


PER_SAMPLE = {
    "spatial_transformer": jax.grad(_spatial_transformer),
    "warp_shared_image": jax.grad(_warp),
    "triplane_normals": jax.grad(_triplane),
    "jacrev_grid_sample": jax.jacrev(_patch),
    "chamfer_l1": jax.grad(_chamfer),
    "kernel_mmd_pdist": jax.grad(_mmd),
    "knn_query_shared_bank": jax.grad(_knn),
    "trilateration_jacobian": _trilateration,
    "gru": jax.grad(_gru),
}
