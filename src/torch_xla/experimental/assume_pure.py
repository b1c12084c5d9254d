"""Functions that are traced only once."""

from collections.abc import Callable
from typing import Any

import lazyxla


def assume_pure(fn: Callable[..., Any], *, add_rng_seed_argument: bool = False) -> Callable[..., Any]:
    """Runs the function's Python once for each signature. See `lazyxla.assume_pure`.

    Random ops take new seeds at each call. With `add_rng_seed_argument`, calls give theirs as `rng_seed`.
    """
    pure = lazyxla.assume_pure(fn)

    def seeded(*args: Any, rng_seed: int = 0, **kwargs: Any) -> Any:
        with lazyxla.fork_rng():
            lazyxla.set_rng_state(int(rng_seed))
            return pure(*args, **kwargs)

    return seeded if add_rng_seed_argument else pure
