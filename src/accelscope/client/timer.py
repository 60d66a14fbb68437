"""Times a block or a function."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import aclosing
from time import perf_counter
from typing import Any, Self, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Timer:
    """Observes the seconds that a block or a call takes, also when it raises.

    A decorated generator is timed from its first item until it ends or is closed.
    """

    def __init__(self, observe: Callable[[float], None]) -> None:
        self._observe = observe

    def __enter__(self) -> Self:
        self._start = perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._observe(perf_counter() - self._start)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def __call__(self, function: F) -> F:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with Timer(self._observe):  # a new one, because calls can overlap
                return function(*args, **kwargs)

        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with Timer(self._observe):
                return await function(*args, **kwargs)

        def timed_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with Timer(self._observe):
                return (yield from function(*args, **kwargs))

        async def timed_stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            with Timer(self._observe):
                async with aclosing(function(*args, **kwargs)) as stream:
                    async for item in stream:
                        yield item

        wrappers: dict[Callable[[Any], bool], Callable[..., Any]] = {
            inspect.iscoroutinefunction: timed_coroutine,
            inspect.isgeneratorfunction: timed_generator,
            inspect.isasyncgenfunction: timed_stream,
        }
        wrapper = next((each for fits, each in wrappers.items() if fits(function)), timed)
        return cast(F, functools.wraps(function)(wrapper))
