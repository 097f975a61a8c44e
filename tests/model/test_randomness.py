"""Every saved state must give the draws that followed it, however NumPy's generator got there."""

import random

import numpy as np
import pytest
from torch import nn

from lightning_gradkit.model.randomness import Randomness

# ruff: noqa: NPY002

MOVES = [lambda: None, np.random.normal, np.random.random, lambda: np.random.bytes(2496), lambda: np.random.seed(3)]


def draws():
    return np.random.normal(size=3).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_a_state_is_that_of_its_moment(seed):
    choose = random.Random(seed).choice
    np.random.seed(seed)
    choose(MOVES)()
    randomness, saved = Randomness(nn.Linear(1, 1)), []
    for _ in range(6):
        saved.append((randomness.state(), np.random.get_state()))
        choose(MOVES)()
    for ours, numpys in saved:
        ours.restore()
        found = draws()
        np.random.set_state(numpys)
        assert found == draws()


def test_a_generator_that_takes_the_global_ones_place_is_followed():
    randomness, original = Randomness(nn.Linear(1, 1)), np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937(5))
    try:
        state, expected = randomness.state(), draws()
        state.restore()
        assert draws() == expected
    finally:
        np.random.set_bit_generator(original)
