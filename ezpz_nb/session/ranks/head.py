"""The host that runs a cluster's supervisor and controller: the kernel's own, or the first node of a job.

Whatever must happen there is a plain function, which `Head.call` runs in the right place.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import zmq

from ezpz_nb.job.batch import BatchJob
from ezpz_nb.protocol.errors import EzpzError

Value = TypeVar("Value")

# libzmq beats on a thread of its own, so a kernel that holds the GIL is not taken for gone.
_HEARTBEAT_SECONDS = 5
_SILENCE_SECONDS = 35
_CALL_SECONDS = 180.0  # a plan asks the scheduler, the launcher and a cold file system


class ContactLost(EzpzError):
    """The job's first node does not answer."""


class Head:
    """The kernel's own host."""

    address: str | None = None  # at which the kernel reaches it, if it is another
    job: BatchJob | None = None  # that we submitted for it
    began: float | None = None  # when that began to run

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        return function(*arguments)

    def is_lost(self) -> bool:
        return False


@dataclass(frozen=True)
class Door:
    """Whoever knows the key may call, so it is kept in the private folder."""

    port: int
    key: str


def _open(kind: int) -> tuple[zmq.Socket, zmq.Socket]:
    """Return a socket, and another that becomes readable when the first loses a peer."""
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = socket.rcvhwm = 0
    socket.heartbeat_ivl, socket.heartbeat_timeout = 1000 * _HEARTBEAT_SECONDS, 1000 * _SILENCE_SECONDS
    return socket, socket.get_monitor_socket(
        zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED, f"inproc://{uuid.uuid4()}"
    )


class RemoteHead(Head):
    """The kernel opens the connection, since compute nodes often may not. It is never opened again."""

    address: str

    def __init__(self, address: str, door: Door, job: BatchJob, seconds: float = _CALL_SECONDS) -> None:
        self.address, self.job, self.seconds = address, job, seconds
        self._socket, self._losses = _open(zmq.DEALER)
        self._socket.reconnect_ivl = -1
        self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_serverkey = door.key.encode()
        self._socket.connect(f"tcp://{address}:{door.port}")
        self._lock, self._numbers = threading.RLock(), itertools.count()
        self._is_lost = False

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        with self._lock:
            number, deadline = b"%d" % next(self._numbers), time.monotonic() + self.seconds
            with contextlib.suppress(zmq.ZMQError):  # it is closed, or has no peer
                self._socket.send_multipart([number, pickle.dumps((function, arguments))], zmq.NOBLOCK)
                while (left := deadline - time.monotonic()) > 0:
                    if self._socket not in zmq.select([self._socket, self._losses], [], [], left)[0]:
                        break
                    answered, outcome = self._socket.recv_multipart()
                    if answered == number:  # and not a call whose wait was stopped
                        value, error = pickle.loads(outcome)
                        if error:
                            raise error
                        return value
        raise ContactLost(f"The job's first node ({self.address}) does not answer.")

    def is_lost(self) -> bool:
        if self._lock.acquire(blocking=False):  # the panel must not wait for a call
            try:
                self._is_lost = self._socket.closed or bool(self._losses.poll(0))
            finally:
                self._lock.release()
        return self._is_lost

    def close(self) -> None:
        with self._lock:
            if not self._socket.closed:
                self._socket.disable_monitor()
                self._losses.close()
                self._socket.close()


class Server:
    """The other end of a `RemoteHead`."""

    def __init__(self, address: str) -> None:
        self._socket, self._losses = _open(zmq.ROUTER)
        key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.bind(f"tcp://{address}:*")
        port = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        self.door = Door(int(port), key.decode())
        self._caller: bytes | None = None  # the latest
        self._socket.router_mandatory = True

    def serve(self, seconds: float) -> None:
        """Answer one call, if any comes so soon."""
        ready = zmq.select([self._socket, self._losses], [], [], seconds)[0]
        if self._losses in ready:
            self._losses.recv_multipart()
        if self._socket in ready:
            self._caller, number, request = self._socket.recv_multipart()
            self._send(number, _outcome(request))

    @property
    def was_called(self) -> bool:
        return self._caller is not None

    def has_caller(self) -> bool:
        """A lost connection proves nothing by itself: it may have been a port scanner's."""
        return self.was_called and self._send(b"", b"")

    def _send(self, *frames: bytes) -> bool:
        try:
            self._socket.send_multipart([self._caller or b"", *frames], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN  # it is there, and has not been reading
        return True


def _outcome(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps((function(*arguments), None))
    except EzpzError as error:
        return pickle.dumps((None, error))
    except Exception:
        return pickle.dumps((None, EzpzError(f"On the job's first node:\n{traceback.format_exc()}")))
