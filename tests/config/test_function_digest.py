from functools import partial

import pytest

from automc.config import function_digest


def defined(source):
    names = {"partial": partial}
    exec(source, names)
    return names["reward"]


@pytest.mark.parametrize(
    "template",
    [
        "reward = lambda c, b: c.score - {} * c.macs",
        "PRICE = {}\nreward = lambda c, b: c.score - PRICE * c.macs",
        "def reward(c, b, price={}): return c.score - price * c.macs",
        "reward = (lambda price: lambda c, b: c.score - price * c.macs)({})",
        "reward = partial(lambda c, b, price: c.score - price * c.macs, price={})",
        "def cost(c): return {} * c.macs\nreward = lambda c, b: c.score - cost(c)",
        "class R:\n def __init__(s, p): s.p = p\n def __call__(s, c, b): return s.p\nreward = R({})",
    ],
)
def test_the_digest_follows_what_a_reward_computes_and_not_where_it_was_defined(template):
    first, again, other = (function_digest(defined(template.format(price))) for price in (5, 5, 6))
    assert first == again != other
