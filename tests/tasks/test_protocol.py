"""Framing, secrets and limits, on servers that the tests start on loopback."""

import json
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from hypothesis import given
from hypothesis import strategies as st

import hpcnb
from hpcnb.system.log import log_os_errors
from hpcnb.tasks import TaskError, Unreachable, contact, wire
from hpcnb.tasks import tasks_pb2 as pb
from support import require_dependency


def encode_frame(message):
    return wire.frame_message(message.SerializeToString())


def encode_hello(job_directory):
    secret = json.loads((job_directory / "server.json").read_text())["secret"]
    return encode_frame(pb.Hello(version="1", secret=secret))


def connect_to_server(job_directory):
    return socket.create_connection(
        contact.read_contact(str(job_directory)).select_address(), timeout=60
    )


def exchange_chunks(job_directory, *chunks):
    """Send `chunks`, and return the messages received until the server closes the connection."""
    data, messages = b"", []
    with connect_to_server(job_directory) as connection, suppress(ConnectionError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with log_os_errors("send to a server that may have disconnected", ConnectionError):
            for chunk in chunks:
                connection.sendall(chunk)
            connection.shutdown(socket.SHUT_WR)
        while received_bytes := connection.recv(1 << 16):
            data += received_bytes
    while data:
        end = 4 + int.from_bytes(data[:4], "big")
        messages.append(data[4:end])
        data = data[end:]
    return messages


ASSIGN_REQUEST = encode_frame(pb.Request(commands=[{"assign": {"count": 1}}]))


def test_messages_may_be_split_and_joined_anywhere(server, job_directory):
    rng, stream, task_ids = random.Random(1), encode_hello(job_directory) + ASSIGN_REQUEST * 3, []
    for _ in range(30):
        offsets = sorted(rng.sample(range(len(stream)), 12))
        chunks = [
            stream[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)
        ]
        task_ids += [
            pb.Reply.FromString(message).results[0].first_id
            for message in exchange_chunks(job_directory, *chunks)[1:]
        ]
    assert task_ids == list(range(1, 91))


def test_fuzzed_frames_leave_the_server_and_its_journal_consistent(server, client, job_directory):
    rng = random.Random(2)
    client.assign(3)
    commands = [
        {"queue": {"id": 1, "bundle": "b"}},
        {"receive": {"instance": "i", "lease": 1000}},
        {"renew": {"id": 1, "lease": 1000}},
        {"add_dependency": {"parent": 2, "child": 3}},
        {"requeue": {"id": 1, "reason": "r"}},
        {"status": {"after": 1, "limit": 2}},
        {"assign": {"count": 2}},
    ]
    samples = [
        encode_frame(pb.Request(commands=[command], client="c", sequence=1)) for command in commands
    ]
    samples += [
        encode_frame(pb.Request(words=["status", "1"])),
        encode_frame(pb.Request(words=["assign"])),
    ]

    def mutate_frame(sample):
        data = bytearray(sample)
        for _ in range(rng.randrange(3)):
            offset = rng.randrange(len(data))
            data[offset : offset + rng.choice([0, 1, 1, 1, 2])] = rng.randbytes(
                rng.choice([0, 1, 1, 1])
            )
        return rng.choice(
            [data, data, wire.frame_message(data[4:]), rng.randbytes(rng.randrange(40))]
        )

    initial_status = client.status()
    for _ in range(400):
        assert (
            len(
                exchange_chunks(
                    job_directory,
                    mutate_frame(encode_frame(pb.Hello(version="1", secret="0" * 64))),
                    ASSIGN_REQUEST,
                )
            )
            <= 1
        )
    assert client.status().equals(initial_status)
    reply_count = sum(
        len(
            exchange_chunks(
                job_directory, encode_hello(job_directory), mutate_frame(rng.choice(samples))
            )
        )
        - 1
        for _ in range(1200)
    )
    assert 100 < reply_count < 1200
    live_status = client.status()
    server.stop()
    assert hpcnb.tasks.status(job_directory).equals(live_status)
    assert "Traceback" not in (job_directory / "server.log").read_text()


def test_an_oversized_frame_is_rejected_from_its_header(server, job_directory):
    for handshake, size in (
        (b"", wire.MAX_HANDSHAKE_BYTES + 1),
        (encode_hello(job_directory), wire.MAX_REQUEST_BYTES + 1),
    ):
        with connect_to_server(job_directory) as connection, connection.makefile("rb") as replies:
            connection.settimeout(8)  # less than the handshake timeout
            connection.sendall(handshake + size.to_bytes(4, "big"))
            assert bool(replies.read()) == bool(handshake)


def test_more_idle_connections_than_open_files_do_not_block_clients(job_directory, start_command):
    server = start_command(
        "serve",
        job_directory,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    server.stdout.readline()
    client = hpcnb.tasks.connect(job_directory)
    with ExitStack() as stack:
        idle_connections = [
            stack.enter_context(connect_to_server(job_directory)) for _ in range(500)
        ]
        assert client.assign() == [1]
        assert hpcnb.tasks.connect(job_directory).assign() == [2]
        assert idle_connections[0].recv(1) == b""


def test_idle_connections_are_dropped_and_clients_reconnect(job_directory):
    code = (
        "import sys, hpcnb.tasks.connection as c, hpcnb.cli.main as m;"
        "c.HANDSHAKE_TIMEOUT_SECONDS = c.IDLE_TIMEOUT_SECONDS = 0.5;"
        "m.main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, "task", "serve", job_directory, "--attached"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        client = hpcnb.tasks.connect(job_directory)
        with connect_to_server(job_directory) as connection:
            connection.sendall(b"\0\0")
            assert connection.recv(1) == b""
        assert client.assign() == [1]
    assert "{'idle': 2}" in (job_directory / "server.log").read_text()


def test_a_client_that_never_reads_does_not_exhaust_server_memory(server, client, job_directory):
    client.assign(10_000)
    process = psutil.Process(server.pid)
    initial_rss = process.memory_info().rss
    with connect_to_server(job_directory) as connection:
        connection.sendall(
            encode_hello(job_directory) + encode_frame(pb.Request(commands=[{"status": {}}])) * 1000
        )
        connection.recv(1)
        assert client.assign() == [10_001]
        assert process.memory_info().rss - initial_rss < 50e6  # the replies total 300 MB


def test_by_default_it_is_on_loopback_and_its_files_are_private(server, job_directory):
    assert [connection.laddr.ip for connection in psutil.Process(server.pid).net_connections()] == [
        "127.0.0.1"
    ]
    for path in (
        job_directory,
        *job_directory.iterdir(),
        *Path(contact.get_registry_directory()).iterdir(),
    ):
        assert path.stat().st_mode & 0o077 == 0, path
    (job_directory / "server.json").chmod(0o644)
    with pytest.raises(TaskError, match="not private"):
        hpcnb.tasks.connect(job_directory)
    server.stop()
    assert not os.listdir(contact.get_registry_directory())


def test_no_command_is_executed_without_the_secret(
    server, client, job_directory, run_hpcnb_task, monkeypatch, tmp_path
):
    [welcome] = exchange_chunks(job_directory, encode_frame(pb.Hello(version="1")), ASSIGN_REQUEST)
    assert pb.Welcome.FromString(welcome) == pb.Welcome(error="wrong secret")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else"))
    result = run_hpcnb_task(server.host, server.port, "assign")
    assert result.returncode == 1 and "holds no secret" in result.stderr
    assert client.assign() == [1]


def test_a_program_on_a_dead_servers_port_fails_authentication(server, job_directory):
    os.kill(server.pid, signal.SIGKILL)
    server.wait()
    with socket.create_server((server.host, server.port)) as mock, ThreadPoolExecutor() as pool:
        connect_future = pool.submit(hpcnb.tasks.connect, job_directory)
        with mock.accept()[0] as connection:
            connection.recv(1024)
            connection.sendall(encode_frame(pb.Welcome(proof="a guess")))
            with pytest.raises(Unreachable, match="is not your task server"):
                connect_future.result()


def test_a_loopback_secret_is_not_sent_to_another_machines_loopback():
    loopback_contact = contact.Contact("elsewhere", "127.0.0.1", ["127.0.0.1"], [4000], "s", "p")
    assert not loopback_contact.is_listening_on("127.0.0.1", 4000)
    with pytest.raises(Unreachable, match="start it with --host"):
        loopback_contact.select_address()
    public_contact = contact.Contact(
        "elsewhere", "node", ["127.0.0.1", "192.0.2.1"], [4000], "s", "p"
    )
    assert public_contact.select_address() == ("node", 4000)
    assert public_contact.is_listening_on("192.0.2.1", 4000) and not public_contact.is_listening_on(
        "127.0.0.1", 4000
    )


@given(st.text(min_size=1), st.integers(1, 20_000))
def test_the_small_codec_agrees_with_the_library(text, repeat_count):
    request = pb.Request(client=text, words=[text * repeat_count, ""])
    assert (
        pb.Request.FromString(wire.encode_strings((2, text), (4, text * repeat_count), (4, "")))
        == request
    )
    reply = pb.Reply(error=text, output=text * repeat_count)
    assert wire.decode_strings(reply.SerializeToString()) == {2: text, 3: text * repeat_count}


@given(st.binary(max_size=12))
def test_the_small_codec_decodes_any_bytes_or_raises_value_error(data):
    with suppress(ValueError):
        assert all(text.encode() in data for text in wire.decode_strings(data).values())


def test_the_generated_code_matches_the_shipped_proto(tmp_path):
    require_dependency(shutil.which("protoc"), "protoc")
    root = Path(hpcnb.__file__).parent.parent
    subprocess.run(["protoc", f"-o{tmp_path}/set", "hpcnb/tasks/tasks.proto"], cwd=root, check=True)
    [compiled] = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for field in message.field:
            field.ClearField("json_name")
    assert compiled == FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
