"""Several environments that step together, in this process or in one each."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlserve.environments import Env, explained
from rlserve.training.rollout.flat_env import FlatEnv
from rlserve.training.rollout.spaces import Spaces
from rlserve_runtime.errors import InputError

EnvFactory = Callable[[], Env]


def vectorize(factory: EnvFactory, spaces: Spaces, count: int, subprocess: bool) -> Any:
    """An environment that ends starts again within the same step."""
    if subprocess:
        return _Workers(lambda: _InWorker(factory(), spaces), count)
    makers = [lambda: FlatEnv(factory(), spaces)] * count
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)


def distinct(factory: EnvFactory) -> EnvFactory:
    """Refuses a function that returns one environment again, which would then play several episodes at once."""
    made: list[Env] = []

    def make() -> Env:
        env = factory()
        if any(env.unwrapped is other for other in made):
            raise InputError("The env function returned the same environment twice. Make a new one at each call.")
        made.append(env.unwrapped)
        return env

    return make


class _InWorker(FlatEnv):
    def __init__(self, env: Env, spaces: Spaces) -> None:
        super().__init__(env, spaces)
        if multiprocessing.parent_process():  # Ctrl-C is the trainer's to handle: it still needs its workers.
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def reset(self, **options: Any) -> Any:
        with _as_text():
            return super().reset(**options)

    def step(self, action: Any) -> Any:
        with _as_text():
            return super().step(action)


@contextlib.contextmanager
def _as_text() -> Iterator[None]:
    """Gymnasium pickles a worker's error, and waits for ever for one that cannot be pickled."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(explained(error)) from error


class _Workers(AsyncVectorEnv):
    def __init__(self, make: EnvFactory, count: int) -> None:
        with self._watching('Scripts need an `if __name__ == "__main__":` guard around their training.'):
            # A forked child would inherit TensorFlow's threads in whatever state they were.
            super().__init__([make] * count, copy=False, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)

    def reset(self, **options: Any) -> Any:
        with self._watching():
            return super().reset(**options)

    def step(self, actions: Any) -> Any:
        with self._watching():
            return super().step(actions)

    def close_extras(self, *arguments: Any, **options: Any) -> None:
        with contextlib.suppress(InputError), self._watching():  # A signal to the whole group has ended them.
            super().close_extras(*arguments, **options)

    @contextlib.contextmanager
    def _watching(self, advice: str = "It may have crashed, or run out of memory.") -> Iterator[None]:
        """Gymnasium takes a worker's death for a broken pipe, and its `close` then trips over that pipe again."""
        try:
            yield
        except (EOFError, ConnectionError) as error:
            if not hasattr(self, "processes"):  # No worker has started, so the environment itself raised it.
                raise
            for process in self.processes:
                process.kill()
                process.join()
            self.closed = True
            raise InputError(f"A worker's process ended. {advice} To debug it, set subprocess=false.") from error
