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
    """Returns a vector environment, in which a finished episode resets within the same step."""
    if subprocess:
        return _Workers(lambda: _InWorker(factory(), spaces), count)
    makers = [lambda: FlatEnv(factory(), spaces)] * count
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)


def distinct(factory: EnvFactory) -> EnvFactory:
    """Wraps a factory to raise if it returns one environment twice, which would then run several episodes at once."""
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
        if multiprocessing.parent_process():  # The trainer handles Ctrl-C, and still needs its workers afterwards.
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def reset(self, **options: Any) -> Any:
        with _as_text():
            return super().reset(**options)

    def step(self, action: Any) -> Any:
        with _as_text():
            return super().step(action)


@contextlib.contextmanager
def _as_text() -> Iterator[None]:
    """Turns errors into `InputError`. Gymnasium pickles a worker's error, and hangs if it cannot be pickled."""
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
        # A signal to the process group may have ended the workers already.
        with contextlib.suppress(InputError), self._watching():
            super().close_extras(*arguments, **options)

    @contextlib.contextmanager
    def _watching(self, advice: str = "It may have crashed, or run out of memory.") -> Iterator[None]:
        """Turns a worker's death into `InputError`. Gymnasium sees a broken pipe, on which `close` would fail again."""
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
