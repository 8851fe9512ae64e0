"""The network interface of the gloo groups.

Left alone, gloo listens at the address of the host name, which is loopback on many nodes and in containers.
"""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import psutil

from clipmill.errors import ClipmillError, InputError, first_line

VARIABLE = "GLOO_SOCKET_IFNAME"


def find_interface(master: str, exchange: Callable[[str], Sequence[str]]) -> str | None:
    """The interface that routes to the other nodes. Every rank calls this.

    `exchange` posts this rank's address, which is empty on the master's node. There it must return those of all ranks.
    """
    own, theirs = _route(master)
    is_masters_node = not own or own == theirs or ipaddress.ip_address(own).is_loopback
    addresses = exchange("" if is_masters_node else own)
    if is_masters_node and (peer := next(filter(None, addresses), None)):
        own, _ = _route(peer)
    for name, entries in psutil.net_if_addrs().items():
        if own and any(entry.address.partition("%")[0] == own for entry in entries):
            return name
    return None


@contextmanager
def using_interface(found: str | None) -> Iterator[None]:
    """For all groups that are made meanwhile. The user's own choice wins."""
    if chosen := os.environ.get(VARIABLE):
        present = psutil.net_if_addrs()
        if not set(chosen.split(",")) <= set(present):
            raise InputError(
                f"{VARIABLE} is {chosen}, but the network interfaces of {socket.gethostname()} are "
                f"{', '.join(present)}. Name one of them in full, or unset {VARIABLE} to have it chosen."
            )
    if chosen or not found:
        yield
        return
    os.environ[VARIABLE] = found
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)


def describe_connecting() -> str:
    return f"connecting to the other ranks with {VARIABLE}={os.environ.get(VARIABLE, '')}"


@contextmanager
def explaining_gloo_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise ClipmillError(
            f"{socket.gethostname()} failed while {describe_connecting()}. Set {VARIABLE} to a network interface "
            f"on which all nodes reach each other; `ip address` lists them. ({first_line(error)})"
        ) from None


def _route(host: str) -> tuple[str, str]:
    """This end's address and the other's, or empty ones if there is no route. No packet is sent."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0], probe.getpeername()[0]
    except OSError:
        return "", ""
