import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.func import grad, vmap
from torch.testing import assert_close

from batchrules import check, loop
from batchrules.authoring import aten
from tests.helpers import needs_cuda, rand, served
from tests.rules.recurrent.models import (
    CELLS,
    FEATURES,
    HIDDEN,
    NETWORKS,
    eager_grads,
    functional,
    score,
    transformed_grads,
    variations,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

# Which of the weights, the input and the initial state are batched.
IN_DIMS = [(None, 0, None), (None, None, 0), (0, None, None), (0, 0, 0)]


def assert_equals_eager(module, x, state, in_dims, **tolerances):
    sample = weights_of(module), x, state
    args = [
        arg if dim is None else variations(arg) for arg, dim in zip(sample, in_dims, strict=True)
    ]
    run = functional(module)
    expected = loop(eager_grads(run), in_dims)(*args)
    assert_close(vmap(run, in_dims)(*args), expected[1], **tolerances)
    assert_close(vmap(transformed_grads(run), in_dims)(*args), expected, **tolerances)


def state_of(module, x):
    with torch.no_grad():
        return module(x)[1] if isinstance(module, nn.RNNBase) else module(x)


@pytest.mark.parametrize("in_dims", IN_DIMS, ids=str)
@pytest.mark.parametrize("kind", NETWORKS)
def test_stacked_bidirectional_network(kind, in_dims):
    module = NETWORKS[kind](num_layers=2, bidirectional=True).double()
    x = rand(4, 2, FEATURES)
    assert_equals_eager(module, x, state_of(module, x), in_dims)


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize(
    ("options", "shape", "dtype"),
    [
        ({"bias": False}, (4, 2), torch.float64),
        ({"batch_first": True}, (2, 4), torch.float32),
        ({"bidirectional": True}, (4,), torch.float32),
        ({}, (1, 1), torch.float64),
        ({}, (2, 0), torch.float64),
    ],
    ids=["no bias", "batch first", "unbatched input", "one step", "no sequences"],
)
def test_network_options(kind, options, shape, dtype):
    module, x = NETWORKS[kind](**options).to(dtype), rand(*shape, FEATURES, dtype=dtype)
    assert_equals_eager(module, x, state_of(module, x), (None, 0, None))


@pytest.mark.parametrize("in_dims", IN_DIMS, ids=str)
@pytest.mark.parametrize("kind", CELLS)
def test_cell(kind, in_dims):
    module, x = CELLS[kind](bias=in_dims[0] is None).double(), rand(2, FEATURES)
    assert_equals_eager(module, x, state_of(module, x), in_dims)


@pytest.mark.parametrize("kind", [*NETWORKS, *CELLS])
def test_per_sample_grads_from_the_default_state(kind):
    module = {**NETWORKS, **CELLS}[kind]()
    run, args = functional(module), (weights_of(module), torch.randn(3, 4, FEATURES))
    expected = loop(eager_grads(run), (None, 0))(*args)
    assert_close(vmap(transformed_grads(run), (None, 0))(*args), expected)


@pytest.mark.parametrize("levels", [((0, None), (None, 0)), ((None, 0), (0, None))], ids=str)
def test_per_sample_grads_of_an_ensemble(levels):
    module = NETWORKS["lstm_projected"](bidirectional=True).double()
    run, args = functional(module), (variations(weights_of(module), 2), rand(3, 4, 2, FEATURES))
    outer, inner = levels
    expected = loop(loop(eager_grads(run), inner), outer)(*args)
    assert_close(vmap(vmap(transformed_grads(run), inner), outer)(*args), expected)


def test_empty_batch():
    module = NETWORKS["gru"]().double()
    args = weights_of(module), rand(0, 4, 2, FEATURES)
    check(transformed_grads(functional(module)), *args, in_dims=(None, 0))


def test_complex_weights():
    module = NETWORKS["gru"](dtype=torch.complex128)

    def run(weights, x):
        return torch.view_as_real(functional(module)(weights, x)[0])

    args = weights_of(module), rand(3, 4, FEATURES, dtype=torch.complex128)
    expected = loop(eager_grads(run), (None, 0))(*args)
    assert_close(vmap(transformed_grads(run), (None, 0))(*args), expected)


def test_output_can_be_written_to():
    module = NETWORKS["tanh"]().double()

    def run(weights, x):
        return [result.relu_() for result in functional(module)(weights, x)]

    args = weights_of(module), rand(3, 4, 2, FEATURES)
    expected = loop(eager_grads(run), (None, 0))(*args)
    assert_close(vmap(transformed_grads(run), (None, 0))(*args), expected)


def test_the_two_biases_get_gradients_of_their_own():
    module = NETWORKS["lstm"]()
    per_sample = vmap(grad(lambda *args: score(functional(module)(*args))), (None, 0))
    grads = per_sample(weights_of(module), torch.randn(3, 4, FEATURES))
    grads["bias_ih_l0"].zero_()
    assert grads["bias_hh_l0"].all()


@pytest.mark.parametrize("kind", NETWORKS)
def test_nan_stays_in_its_slice(kind):
    module = NETWORKS[kind](bidirectional=True).double()
    run, weights, xs = functional(module), weights_of(module), rand(3, 4, 2, FEATURES)
    xs[1, 2] = torch.nan
    grads, _ = vmap(transformed_grads(run), (None, 0))(weights, xs)
    expected, _ = loop(eager_grads(run), (None, 0))(weights, xs)
    assert_close(grads, expected, equal_nan=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nn.GRU(FEATURES, HIDDEN)(x[:0]),
        lambda x: nn.GRUCell(FEATURES, HIDDEN)(x, torch.zeros(1, HIDDEN)),
        lambda x: nn.RNNCell(FEATURES + 1, HIDDEN)(x),
        lambda x: nn.LSTMCell(FEATURES, HIDDEN)(x, (torch.zeros(4, HIDDEN), torch.zeros(4, 1))),
        lambda x: nn.GRU(FEATURES, HIDDEN)(x, torch.zeros(1, HIDDEN).double()),
    ],
    ids=["no steps", "state's rows", "input's size", "memory's size", "state's dtype"],
)
def test_refuses_what_the_loop_refuses(call):
    for mapper in (loop, vmap):
        with pytest.raises(RuntimeError):
            mapper(call)(torch.randn(3, 4, FEATURES))


class TestDropout:
    @pytest.fixture
    def module(self):
        return nn.GRU(FEATURES, 16, num_layers=2, dropout=0.5).double()

    @pytest.fixture
    def copies(self):
        return rand(4, 2, FEATURES).expand(3, -1, -1, -1)

    def test_is_refused_by_default(self, module, copies):
        with pytest.raises(RuntimeError, match="randomness"):
            vmap(module)(copies)

    def test_is_off_in_eval_mode(self, module, copies):
        check(module.eval(), copies)

    def test_same_draws_eagers_mask(self, module):
        def run(weights, x):
            torch.manual_seed(1)
            return functional(module)(weights, x)

        args = weights_of(module), rand(3, 4, 2, FEATURES)
        actual = vmap(transformed_grads(run), (None, 0), randomness="same")(*args)
        assert_close(actual, loop(eager_grads(run), (None, 0))(*args))

    @pytest.mark.parametrize("is_input_batched", [True, False])
    def test_different_acts_between_layers(self, module, copies, is_input_batched):
        def run(x):
            return module(x if is_input_batched else copies[0])[1]

        first_layer, second_layer = vmap(run, randomness="different")(copies).unbind(1)
        assert_close(first_layer[0], first_layer[1])
        assert not torch.allclose(second_layer[0], second_layer[1])


@pytest.mark.parametrize("kind", [*NETWORKS, *CELLS])
def test_autocast_gives_the_loops_dtypes(kind):
    module = {**NETWORKS, **CELLS}[kind]()
    # Without bfloat16 in the CPU, eager's oneDNN LSTM cannot run.
    onednn = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    run = torch.autocast("cpu", torch.bfloat16)(functional(module))
    args = weights_of(module), torch.randn(3, 4, FEATURES)
    with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
        expected = loop(eager_grads(run), (None, 0))(*args)
        actual = vmap(transformed_grads(run), (None, 0))(*args)
    # A few roundings to bfloat16, whose unit is 2**-8, of values up to about 4.
    assert_close(actual, expected, rtol=2**-5, atol=2**-5)


def test_inference_mode():
    module, xs = NETWORKS["lstm"](), torch.randn(3, 4, FEATURES)
    with torch.inference_mode():
        check(module, xs)


@pytest.mark.parametrize("op", [torch.gru, torch.rnn_tanh])
def test_cuda_takes_the_same_route(op):
    weights = weights_of(NETWORKS["gru" if op is torch.gru else "tanh"]()).values()
    with FakeTensorMode(), served(getattr(aten, op.__name__).input) as seen:
        shapes = (3, 4, 2, FEATURES), (1, 2, HIDDEN), *(weight.shape for weight in weights)
        xs, state, *params = (torch.empty(shape, device="cuda") for shape in shapes)
        output, _ = vmap(lambda x: op(x, state, params, True, 1, 0.0, True, False, False))(xs)
    assert seen
    assert (output.shape, output.device.type) == ((3, 4, 2, HIDDEN), "cuda")


@needs_cuda
@pytest.mark.parametrize("kind", [*NETWORKS, *CELLS])
def test_on_cuda(kind):
    module = {**NETWORKS, **CELLS}[kind]().double().cuda()
    x = rand(4, FEATURES).cuda()
    check(module, variations(x))
    with torch.backends.cudnn.flags(enabled=False):
        assert_equals_eager(module, x, state_of(module, x), (None, 0, 0))
