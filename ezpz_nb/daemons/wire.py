"""The socket between a kernel and a head process.

A request is the name of one of the head's methods, with its arguments. CurveZMQ encrypts the connection, and
only a client that knows the server's key can open one. The key is stored in the head's private folder.

A message is the call's number, a space and a pickle. It is one frame, so Stop cannot leave half of it unsent.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from ezpz_nb.protocol.errors import EzpzError

LOOPBACK = "127.0.0.1"
CALL_SECONDS = 180.0  # planning a launch asks the scheduler, the launcher and a cold file system
_HEARTBEAT_SECONDS = 5
_SILENCE_SECONDS = 35


class ContactLost(EzpzError):
    """The head process does not answer."""


def _open(kind: int, heartbeats: bool) -> zmq.Socket:
    """Heartbeats detect a lost host. libzmq's own thread sends them, even while the GIL is held."""
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.rcvhwm = 0
    if heartbeats:
        socket.heartbeat_ivl = 1000 * _HEARTBEAT_SECONDS
        socket.heartbeat_timeout = 1000 * _SILENCE_SECONDS
    return socket


class Client:
    """The kernel opens the connection, since compute nodes often may not. A lost one is never reopened."""

    def __init__(self, address: str, port: int, key: str, heartbeats: bool) -> None:
        self._address = address
        self._socket = _open(zmq.DEALER, heartbeats)
        self._disconnections = self._socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED, f"inproc://{os.urandom(16).hex()}"
        )
        self._socket.reconnect_ivl = -1
        self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_serverkey = key.encode()
        self._socket.connect(f"tcp://{address}:{port}")
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._is_lost = False

    def call(self, name: str, *arguments: Any, seconds: float = CALL_SECONDS) -> Any:
        with self._lock, contextlib.suppress(zmq.ZMQError):  # the socket is closed, or has no peer
            number = b"%d" % next(self._numbers)
            deadline = time.monotonic() + seconds
            self._socket.send(number + b" " + pickle.dumps((name, arguments)), zmq.NOBLOCK)
            while (seconds_left := deadline - time.monotonic()) > 0:
                readable, _, _ = zmq.select([self._socket, self._disconnections], [], [], seconds_left)
                if self._socket not in readable:
                    break
                answered, _, reply = self._socket.recv().partition(b" ")
                if answered != number:  # a probe of the connection, or the reply to an interrupted call
                    continue
                value, error = pickle.loads(reply)
                if error:
                    raise error
                return value
        raise ContactLost(f"The cluster's head process, at {self._address}, does not answer.")

    def is_lost(self) -> bool:
        if self._lock.acquire(blocking=False):  # the panel must not wait for a call
            try:
                self._is_lost = self._socket.closed or bool(self._disconnections.poll(0))
            finally:
                self._lock.release()
        return self._is_lost

    def close(self) -> None:
        with self._lock:
            if not self._socket.closed:
                self._socket.disable_monitor()
                self._disconnections.close()
                self._socket.close()


class Server:
    def __init__(self, for_other_hosts: bool) -> None:
        self._socket = _open(zmq.ROUTER, heartbeats=for_other_hosts)
        self._socket.router_mandatory = True  # a send to a client that has gone then fails
        key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        interface = "*" if for_other_hosts else LOOPBACK
        self._socket.bind(f"tcp://{interface}:*")
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.key = key.decode()
        self.caller = b""  # the id of the client whose request is being answered

    def wait(self, descriptor: int, seconds: float) -> bool:
        """Sleep until a request arrives or `descriptor` is readable. Return whether there is a request."""
        readable, _, _ = zmq.select([self._socket, descriptor], [], [], seconds)
        return self._socket in readable

    def answer(self, handlers: Mapping[str, Callable[..., Any]]) -> None:
        self.caller, message = self._socket.recv_multipart()
        number, _, request = message.partition(b" ")
        try:
            name, arguments = pickle.loads(request)
            reply = pickle.dumps((handlers[name](*arguments), None))
        except EzpzError as error:
            reply = pickle.dumps((None, error))
        except Exception:
            reply = pickle.dumps((None, EzpzError(f"In the head process:\n{traceback.format_exc()}")))
        self._send(self.caller, number + b" " + reply)

    def is_connected(self, client: bytes) -> bool:
        """Send an empty message to find out. ZeroMQ's notice of a disconnection does not name the client."""
        return self._send(client, b"")

    def _send(self, client: bytes, message: bytes) -> bool:
        try:
            self._socket.send_multipart([client, message], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN  # the client is connected, but has not been reading
        return True
