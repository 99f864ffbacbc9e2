"""Three ordinary torch.func programs, run on stock PyTorch and then with batchrules."""

import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap

import batchrules


def spatial_transformer():
    """Per-sample gradients of a network that warps its input."""
    locate = nn.Sequential(nn.Flatten(), nn.Linear(16 * 16, 6))
    params = {name: p.detach() / 10 for name, p in locate.named_parameters()}
    images, targets = torch.randn(2, 256, 1, 1, 16, 16)

    def loss(params, image, target):
        theta = torch.eye(2, 3) + functional_call(locate, params, image).view(1, 2, 3)
        grid = F.affine_grid(theta, image.shape, align_corners=False)
        return F.mse_loss(F.grid_sample(image, grid, align_corners=False), target)

    reference = batchrules.loop(grad(loss), (None, 0, 0))(params, images, targets)
    return lambda: vmap(grad(loss), (None, 0, 0))(params, images, targets), reference


def triplane_normals():
    """The gradient of one shared feature field at the points of each ray."""
    planes, rays = torch.randn(3, 16, 64, 64), torch.rand(256, 32, 3) * 2 - 1

    def density(points):
        grid = torch.stack([points[:, :2], points[:, 1:], points[:, ::2]])[:, None]
        return F.grid_sample(planes, grid, align_corners=True).sum(0).sigmoid().mean()

    return lambda: vmap(grad(density))(rays), batchrules.loop(grad(density))(rays)


def cdist_jacobian():
    """How the ranges from tags to anchors change as the tags move."""
    tags, anchors = torch.randn(2, 24, 3)

    def ranges(tags):
        return torch.cdist(tags, anchors)

    return lambda: jacrev(ranges)(tags), torch.autograd.functional.jacobian(ranges, tags)


def measure(run, reference):
    """Whether the result equals the reference, and the best time of several calls."""
    times = []
    for _ in range(10):
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    try:
        torch.testing.assert_close(result, reference)
    except AssertionError:
        return "WRONG", min(times)
    return "equal", min(times)


def main():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    warnings.filterwarnings("ignore", "There is a performance drop")  # Stock says that it loops.
    print("Results are compared with a loop over the samples, or with plain autograd.\n")
    print(f"{'':22}{'stock':>16}{'batchrules':>18}{'speed-up':>11}")
    for program in (spatial_transformer, triplane_normals, cdist_jacobian):
        run, reference = program()
        try:
            stock, stock_time = measure(run, reference)
            of_stock = f"{stock} {stock_time * 1e3:7.1f} ms"
        except RuntimeError:
            stock = of_stock = "raises"
        with batchrules.installed():
            ours, our_time = measure(run, reference)
        gain = f"{stock_time / our_time:10.1f}x" if stock == "equal" else ""
        print(f"{program.__name__:22}{of_stock:16}  {ours} {our_time * 1e3:7.1f} ms{gain}")
        if ours != "equal":
            raise SystemExit("batchrules differs from the reference")


if __name__ == "__main__":
    main()
