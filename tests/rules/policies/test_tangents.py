import torch
from torch.func import jacfwd, vmap

from tests.helpers import rand


def test_a_clone_can_be_updated_in_place_under_vmap_of_jacfwd():
    xs = rand(3, 4)
    jacobians = vmap(jacfwd(lambda x: x.clone().sin_()))(xs)
    torch.testing.assert_close(jacobians, xs.cos().diag_embed())


def test_the_second_derivative_passes_through_the_clone():
    xs = rand(3)
    torch.testing.assert_close(vmap(jacfwd(jacfwd(lambda x: x.clone().sin_())))(xs), -xs.sin())
