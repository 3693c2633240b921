"""Random operators: the device's numbers cannot equal the CPU's, but their distribution must."""

import functools

import torch
from torch import distributions, nn
from torch.nn import functional as F

from sweep.compare import DiffersError, Place

SIZE = 1 << 17
ODDS = (0.5, 0.0, 0.3, 0.199, 0.001)
SIGMAS = 5.5
"""A right sampler is this far off once in 25 million comparisons."""
SHARES = (0.0001, 0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999, 0.9999)


def _odds(x):
    return x.new_tensor(ODDS)


def _attention(x):
    """With one key, each result is that key's weight."""
    ones = x.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.1)


def _recurrent(x):
    """Two layers that pass on what they get, but for the dropout between them."""
    weights = [x.new_ones(1, 1), x.new_zeros(1, 1)] * 2
    return torch.rnn_relu(
        x.view(1, -1, 1), x.new_zeros(2, SIZE, 1), weights, False, 2, 0.1, True, False, False
    )[0]


def _gated(network, gates, x):
    """The second layer gives 0 where the first one's result was dropped."""
    state = x.new_zeros(2, SIZE, 1)
    weights = [x.new_ones(gates, 1), x.new_zeros(gates, 1)] * 2
    options = False, 2, 0.1, True, False, False
    return network(x.view(1, -1, 1), [state, state] if gates == 4 else state, weights, *options)[0].sign()


# Each gets a tensor of ones.
ENTRIES = {
    "rand": lambda x: torch.rand(SIZE, dtype=x.dtype, device=x.device),
    "rand_like": torch.rand_like,
    "randn": lambda x: torch.randn(SIZE, dtype=x.dtype, device=x.device),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 50257, (SIZE,), device=x.device),
    "randint.large": lambda x: torch.randint(0, 2**40, (SIZE,), device=x.device) % 1021,
    "randint_like": lambda x: torch.randint_like(x, 2, 100),
    "random_": lambda x: x.clone().random_(7),
    "random_.all": lambda x: x.clone().random_(),
    "randint.int8": lambda x: torch.randint(-5, 100, (SIZE,), dtype=torch.int8, device=x.device),
    "randn.float16": lambda x: torch.randn_like(x, dtype=torch.float16),
    "bernoulli_.bool": lambda x: torch.empty_like(x, dtype=torch.bool).bernoulli_(0.3),
    "bernoulli.out": lambda x: torch.bernoulli(x * 0.002, out=torch.empty_like(x)),
    "LSTM dropout": functools.partial(_gated, torch.lstm, 4),
    "GRU dropout": functools.partial(_gated, torch.gru, 3),
    "randperm": lambda x: torch.randperm(SIZE, device=x.device).diff(prepend=x.new_zeros(1).long()),
    "uniform_": lambda x: x.clone().uniform_(-0.02, 0.03),
    "normal_": lambda x: x.clone().normal_(1, 0.02),
    "normal.mean": lambda x: torch.normal(x * 3, 2.0),
    "normal.std": lambda x: torch.normal(1.0, x * 3),
    "normal.both": lambda x: torch.normal(x * 2, x * 3),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "exponential_": lambda x: x.clone().exponential_(2),
    "cauchy_": lambda x: x.clone().cauchy_(),
    "geometric_": lambda x: x.clone().geometric_(0.1),
    "poisson": lambda x: torch.poisson(x * 4),
    "bernoulli": lambda x: torch.bernoulli(x * 0.15),
    "bernoulli.rare": lambda x: torch.bernoulli(x * 0.001),
    "bernoulli_.float": lambda x: x.clone().bernoulli_(0.999),
    "bernoulli_.Tensor": lambda x: x.clone().bernoulli_(x.float() * 0.001),
    "multinomial": lambda x: torch.multinomial(x[:, None] * _odds(x), 1),
    "multinomial.replacement": lambda x: torch.multinomial(_odds(x), SIZE, replacement=True),
    "multinomial.second": lambda x: torch.multinomial(x[:, None] * _odds(x), 2)[:, 1],
    "multinomial.wide": lambda x: torch.multinomial(x[:256].expand(SIZE, -1), 1),
    "dropout": lambda x: F.dropout(x, 0.1),
    "dropout.rare": lambda x: F.dropout(x, 0.002),
    "dropout.inplace": lambda x: F.dropout(x.clone(), 0.1, inplace=True),
    "dropout2d": lambda x: F.dropout2d(x.view(-1, 4, 1, 1), 0.1),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.1, training=True),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x.view(-1, 4, 1), 0.1, training=True),
    "attention dropout": _attention,
    "recurrent dropout": _recurrent,
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x[:, None] * _odds(x), hard=True).argmax(1),
    "trunc_normal_": lambda x: nn.init.trunc_normal_(x.clone(), std=0.02),
    "trunc_normal_.narrow": lambda x: nn.init.trunc_normal_(x.clone(), a=-0.5, b=1.0),
    "kaiming_uniform_": lambda x: nn.init.kaiming_uniform_(x.clone().view(-1, 64)),
    "xavier_normal_": lambda x: nn.init.xavier_normal_(x.clone().view(-1, 64)),
    "Gamma": lambda x: distributions.Gamma(x * 2, x).sample(),
    "Beta": lambda x: distributions.Beta(x * 2, x).sample(),
    "Binomial": lambda x: distributions.Binomial(10, x * 0.25).sample(),
}


def _same_shares(ours, references):
    """The share of the values that is below each of some points, and at or below it."""
    ordered = references[0].sort().values
    for point in (ordered[int(share * SIZE)] for share in SHARES):
        for compare in (torch.lt, torch.le):
            got, *wanted = (compare(each, point).double().mean().item() for each in (ours, *references))
            room = SIGMAS * (2 * max(min(each, 1 - each) for each in (got, *wanted)) / SIZE) ** 0.5
            if not min(wanted) - room <= got <= max(wanted) + room:
                raise DiffersError(
                    f"{got:.5f} of the values are {compare.__name__} {point:.5g}, not {wanted}"
                )


def _compare(draw, dtype, is_compiled):
    ones = torch.ones(SIZE, dtype=dtype)
    try:
        cpus = draw(ones).flatten()
    except RuntimeError:
        return False
    # The CPU's own bf16 numbers are coarse, and better ones are no fault.
    references = [cpus.double(), draw(ones.float()).flatten().to(cpus.dtype).double()]
    on_device = Place("tpu", is_compiled=is_compiled).prepare(lambda x: (draw(x), draw(x)))

    def seeded(seed, calls):
        torch.manual_seed(seed)
        return [each.cpu().flatten() for _ in range(calls) for each in on_device(ones.to("tpu"))]

    first, *others = *seeded(1, 2), seeded(2, 1)[0]
    if (first.dtype, first.shape) != (cpus.dtype, cpus.shape):
        raise DiffersError(f"{first.dtype}{list(first.shape)}, not {cpus.dtype}{list(cpus.shape)}")
    if not first.equal(seeded(1, 1)[0]):
        raise DiffersError("one seed gave two results")
    if cpus.isfinite().all() and not first.isfinite().all():
        raise DiffersError("some values are not finite")
    _same_shares(first.double(), references)
    above = [(each.double() > first.double().clamp(-1e3, 1e6).mean()).double() for each in (first, *others)]
    # A draw may also repeat the one before it at another place.
    for other in (
        *above[1:],
        *(each.roll(shift) for each in above[:2] for shift in (4, 8, SIZE // 4, SIZE // 2)),
    ):
        if torch.corrcoef(torch.stack([above[0], other]))[0, 1] > 0.1:
            raise DiffersError("two draws, calls or seeds are not independent")
    return True


def checks(name, dtype, is_compiled, count):
    yield "", functools.partial(_compare, ENTRIES[name], dtype, is_compiled)
