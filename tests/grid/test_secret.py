"""What the Grid's keys protect: messages, files and links."""

import asyncio
import contextlib
import ssl
from types import SimpleNamespace

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.core.errors import UnavailableError
from substrate.grid.peers.tunnel import Tunnel
from substrate.grid.secret import FileCipher, Key

OURS, THEIRS = Key("sk-test"), Key("sk-other")


def test_a_message_is_read_with_one_key_from_one_place_and_only_whole():
    sent = OURS.encrypt("s", b"data")
    assert (OURS.decrypt("s", sent), sent == OURS.encrypt("s", b"data")) == (b"data", False)
    spoiled = (THEIRS, "s", sent), (OURS, "t", sent), (OURS, "s", sent + b"!"), (OURS, "s", sent[:5]), (OURS, "s", b"")
    assert [key.decrypt(place, data) for key, place, data in spoiled] == [None] * 5


@given(st.lists(st.binary(min_size=1), max_size=4))
def test_a_file_is_read_only_with_all_its_chunks_in_order(chunks):
    stored = list((cipher := FileCipher(OURS, "digest", b"salt")).encrypt(chunks))
    assert b"".join(cipher.decrypt(stored)) == b"".join(chunks)
    spoiled = [(cipher, stored[:-1]), (cipher, stored[1:]), (cipher, [stored[-1], *stored])]
    spoiled += [(FileCipher(OURS, "another", b"salt"), stored), (FileCipher(THEIRS, "digest", b"salt"), stored)]
    for reader, each in spoiled:
        with pytest.raises(UnavailableError, match="checksum"):
            list(reader.decrypt(each))


def sockets():
    def end(inbox, outbox):
        def send_bytes(data):
            return outbox.put(SimpleNamespace(type=aiohttp.WSMsgType.BINARY, data=data))

        return SimpleNamespace(receive=inbox.get, send_bytes=send_bytes)

    there, back = asyncio.Queue(), asyncio.Queue()
    return end(back, there), end(there, back)


async def shake_hands(*ends):
    async with asyncio.TaskGroup() as group:
        for each in ends:
            group.create_task(each.shake_hands())


async def test_messages_of_any_size_cross_a_tunnel_and_a_forged_one_ends_it():
    near, far = sockets()
    await shake_hands(caller := Tunnel(near, OURS, "a", "b"), callee := Tunnel(far, OURS, "b"))
    for data in (sent := [b"x", b"0123456" * 100_000, b"y"]):
        await caller.send(data)
    await near.send_bytes(b"\x17\x03\x03\x00\x20" + bytes(32))
    assert [await callee.receive() for _ in range(4)] == [*sent, None]


@pytest.mark.parametrize("stranger", ["callee", "another node", "caller", "caller without a certificate"])
async def test_each_end_refuses_one_that_cannot_prove_itself(stranger):
    near, far = sockets()
    caller = Tunnel(near, THEIRS if stranger == "caller" else OURS, "stranger" if stranger == "caller" else "a", "b")
    callee = Tunnel(far, THEIRS if stranger == "callee" else OURS, "c" if stranger == "another node" else "b")
    if stranger.startswith("caller"):  # which does not mind whom it calls
        context = caller._tls.context if stranger == "caller" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        caller._tls = context.wrap_bio(caller._in, caller._out)
    judge, other = (callee, caller) if stranger.startswith("caller") else (caller, callee)
    task = asyncio.create_task(other.shake_hands())
    with pytest.raises(ssl.SSLError, match=r"CERTIFICATE"):
        await judge.shake_hands()
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
