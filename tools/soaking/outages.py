"""A loopback proxy in front of an S3 server, which can be made to fail."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from clipmill.parallel import exit_with_parent

KINDS = ("503", "reset", "silence")
_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Proxy:
    """It runs in a process of its own, because ranks are forked from this one. An outage also cuts transfers."""

    def __init__(self, endpoint: str) -> None:
        self._target_port = int(endpoint.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._outage, self._failures = multiprocessing.RawValue("i", 0), multiprocessing.RawValue("i", 0)
        self._process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(self._serve()))

    def __enter__(self) -> "Proxy":
        self._process.start()
        self._listener.close()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    @property
    def failures(self) -> int:
        """The requests that outages have struck so far."""
        return self._failures.value

    @contextmanager
    def down(self, kind: str) -> Iterator[None]:
        self._outage.value = 1 + KINDS.index(kind)
        try:
            yield
        finally:
            self._outage.value = 0

    async def _serve(self) -> None:
        exit_with_parent()
        await (await asyncio.start_server(self._connect, sock=self._listener)).serve_forever()

    async def _connect(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        answers, server = await asyncio.open_connection("127.0.0.1", self._target_port)
        client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        relays = [self._relay(requests, server, client), self._relay(answers, client, None)]
        tasks = list(map(asyncio.create_task, relays))
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        client.close()
        server.close()

    async def _relay(
        self, source: asyncio.StreamReader, target: asyncio.StreamWriter, client: asyncio.StreamWriter | None
    ) -> None:
        """Given the `client`, this carries its requests."""
        with suppress(OSError):
            while data := await source.read(1 << 16):
                if outage := self._outage.value:
                    self._failures.value += 1
                    if KINDS[outage - 1] == "503" and client:
                        client.write(_UNAVAILABLE)
                    while KINDS[outage - 1] == "silence" and self._outage.value:
                        await asyncio.sleep(0.02)
                    return
                target.write(data)
                await target.drain()
