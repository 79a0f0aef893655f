"""A TCP proxy on loopback that is as slow as the ssh tunnel through which most users reach JupyterLab."""

import asyncio
import contextlib
import threading

BITS_PER_SECOND = 10_000_000
ROUND_TRIP = 0.1  # seconds
_PACKET = 16_384  # bytes
_WINDOW = 16  # packets that one connection may have under way, which is enough to fill the link


class _Direction:
    """One direction of the link. All connections share it, as they share a tunnel."""

    def __init__(self):
        self._free_at = 0.0

    async def carry(self, reader, writer):
        loop = asyncio.get_running_loop()
        under_way = asyncio.Queue(_WINDOW)

        async def send():
            with contextlib.suppress(OSError):
                while data := await reader.read(_PACKET):
                    self._free_at = max(self._free_at, loop.time()) + 8 * len(data) / BITS_PER_SECOND
                    await under_way.put((self._free_at + ROUND_TRIP / 2, data))
            await under_way.put(None)

        sending = asyncio.ensure_future(send())
        try:
            with contextlib.suppress(OSError):
                while packet := await under_way.get():
                    arrival, data = packet
                    await asyncio.sleep(arrival - loop.time())
                    writer.write(data)
                    await writer.drain()
        finally:
            sending.cancel()
            writer.close()


class SlowLink:
    """Passes the connections to its own `port` on to a server's port on loopback."""

    def __init__(self, server_port):
        self._server_port = server_port
        self._up, self._down = _Direction(), _Direction()
        self._listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()
        assert self._listening.wait(30), "The proxy did not start."

    def close(self):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(30)

    async def _serve(self):
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = listener.sockets[0].getsockname()[1]
        self._listening.set()
        await self._closing.wait()
        listener.close()

    async def _connect(self, from_page, to_page):
        with contextlib.closing(to_page), contextlib.suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
            await asyncio.gather(self._up.carry(from_page, to_server), self._down.carry(from_server, to_page))
