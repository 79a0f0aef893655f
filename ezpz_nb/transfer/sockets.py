"""The two ends of a connection that carries variables. Either may be the one that sends.

On one host it is a file in a private folder. Across hosts it is CurveZMQ with a key that is used once, and
that reaches the other end only through the controller's encrypted channel.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from socket import gethostname

import zmq

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.replies import Endpoint

_REDIAL_MILLISECONDS = 20
_MAX_SOCKET_FOLDER = 70  # a Unix socket's path holds about 100 bytes


def listen(socket: zmq.Socket, address: str | None) -> Endpoint:
    """With no `address`, only this user on this host can connect. Call `remove` afterwards."""
    endpoint: Endpoint = {"host": gethostname(), "folder": None, "url": None, "key": None}
    try:
        parent = None if len(tempfile.gettempdir()) < _MAX_SOCKET_FOLDER else "/tmp"
        folder = endpoint["folder"] = tempfile.mkdtemp(prefix="ezpz_nb-", dir=parent)
        socket.bind(_url_in(folder))
    except (OSError, zmq.ZMQError) as error:
        remove(endpoint)
        endpoint["folder"] = None
        if address is None:
            raise UsageError(
                f"Variables move through a socket in $TMPDIR, and none can be made ({error.strerror}): "
                "see that the folder exists and has room. Nothing was changed."
            ) from None
    if address is not None:
        key, socket.curve_secretkey = zmq.curve_keypair()  # so the socket in the folder stays unencrypted
        socket.curve_server = True
        try:
            socket.bind(f"tcp://{address}:*")
        except zmq.ZMQError as error:
            remove(endpoint)
            raise UsageError(
                f"No socket for variables can be opened at {address} ({error.strerror}): see that the "
                "interface is up, or restart with another --interface. Nothing was changed."
            ) from None
        endpoint["url"], endpoint["key"] = socket.getsockopt_string(zmq.LAST_ENDPOINT), key.decode()
    return endpoint


def remove(endpoint: Endpoint | None) -> None:
    if endpoint and endpoint["folder"]:
        shutil.rmtree(endpoint["folder"], ignore_errors=True)


def dial(socket: zmq.Socket, endpoint: Endpoint) -> None:
    socket.reconnect_ivl = _REDIAL_MILLISECONDS
    folder, url, key = endpoint["folder"] or "", endpoint["url"], endpoint["key"]
    # Containers on one host may each have a /tmp of their own.
    is_local = endpoint["host"] == gethostname() and os.path.isdir(folder)
    if url and key and not is_local:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = key.encode()
        socket.connect(url)
    else:
        socket.connect(_url_in(folder))


def _url_in(folder: str) -> str:
    return f"ipc://{os.path.join(folder, 'socket')}"
