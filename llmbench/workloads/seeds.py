"""Named, independent random streams, so that changing one key leaves every other draw as it was."""

import numpy as np


def random_stream(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, *name.encode()])
