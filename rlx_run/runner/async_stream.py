"""A stream for asyncio. Steps run in worker threads, so the event loop never waits for one."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Generic, Self

from rlx_run.options.keywords import Parsed
from rlx_run.runner.results import Generation, Token
from rlx_run.runner.stream import Stream


class AsyncStream(AsyncIterator[str], Generic[Parsed]):
    """Pieces of text. To stop early, cancel the task that awaits it, close it or drop it."""

    def __init__(self, start: Callable[[], Stream[Parsed]]) -> None:
        self._start = start
        self._stream: Stream[Parsed] | None = None
        self._ready: deque[Token] = deque()
        self._is_done = self._is_closed = False

    async def __anext__(self) -> str:
        while token := await self._next_token():
            if token.text:
                return token.text
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._is_closed = True
        if self._stream:
            self._stream.close()

    async def tokens(self) -> AsyncIterator[Token]:
        """As `Stream.tokens`."""
        while token := await self._next_token():
            yield token

    async def result(self) -> Generation[Parsed]:
        """Generates whatever is left, and returns the whole."""
        while await self._next_token():
            pass
        assert self._stream
        return self._stream.result()

    async def _next_token(self) -> Token | None:
        """A thread is held for one step at most, so any number of streams can share each step."""
        import asyncio  # which is slow to import, and most programs do without

        try:
            if self._stream is None:
                self._stream = await asyncio.to_thread(self._start)  # which tokenizes the prompt
                if self._is_closed:
                    self._stream.close()
            while not (self._ready or self._is_done):
                await asyncio.to_thread(self._stream.advance)
                tokens, self._is_done = self._stream.poll()
                self._ready += tokens
            if self._ready:
                return self._ready.popleft()
            await asyncio.to_thread(list, self._stream.tokens())  # none, but it raises any error
            return None
        except BaseException:
            await self.aclose()
            raise
