"""An endpoint that refuses every connection. Its port is bound, so no other program can have it."""

import socket

_never_listening = socket.socket()
_never_listening.bind(("127.0.0.1", 0))
NOWHERE = f"http://127.0.0.1:{_never_listening.getsockname()[1]}"
