"""A process at one end of the real channel is frozen with SIGSTOP. There is no Ray here."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import asdict

import pytest
from rehost.configs import ModelArgs
from rehost.deployments.channel import connection
from rehost.deployments.channel.messages import Address
from rehost.deployments.channel.server import ChannelServer
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.cluster.state import State
from rehost.deployments.ingress.client import ModelClient
from rehost.deployments.requests.budget import Budget
from support import eventually
from support.workers import Callers, Outcomes

PEER = """
import asyncio, dataclasses, json, os, sys
from rehost.deployments.requests.budget import Budget
from rehost.deployments.channel import connection, link, messages, server
from rehost.handlers.worker.protocol import Responded

connection._HEARTBEAT_S = 0.1

class Queue:
    depth = 0
    def refuse_if_unable(self): pass
    def admit(self, pending): pending.put(Responded(0, 200, None, [], b"%d" % os.getpid(), False, {}))
    def on_lost(self, unanswered): pass

async def main():
    if sys.argv[1:]:
        await link.Link(Queue()).connect(messages.Address(**json.loads(sys.argv[1])))
        print("{}", flush=True)
    else:
        address = await server.ChannelServer(Queue(), Budget(1), {}).listen("127.0.0.1")
        print(json.dumps(dataclasses.asdict(address)), flush=True)
    await asyncio.sleep(120)

asyncio.run(main())
"""


@pytest.fixture
def loop(monkeypatch):
    monkeypatch.setattr(connection, "_HEARTBEAT_S", 0.1)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


@pytest.fixture
def start():
    """Starts a replica's end of the channel, or, given an address, the ingress's end."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-c", PEER, *arguments]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        return started[-1].pid, json.loads(started[-1].stdout.readline())

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def linked(loop, start):
    clients = []

    def linked(timeout_s):
        replicas = {pid: Address(**address) for pid, address in (start(), start())}
        info = ModelInfo.of(ModelArgs(source="m", timeout_s=timeout_s))
        client = ModelClient(State("m", "ready", info), lambda: None, None, Outcomes())
        clients.append(client)
        loop.call_soon_threadsafe(client.set_replicas, set(replicas.values()))
        eventually(lambda: len(client.links) == 2)
        return client, Callers(loop, client.submit), replicas

    yield linked
    loop.call_soon_threadsafe(clients[0].close)
    eventually(lambda: not clients[0].open_links)


def test_a_replica_is_avoided_after_one_timeout_and_used_again_when_it_answers(linked, monkeypatch):
    monkeypatch.setattr(connection, "_HEARTBEAT_S", 60)  # So that only the timeout can tell.
    _, model, (frozen, other) = linked(timeout_s=0.1)
    os.kill(frozen, signal.SIGSTOP)
    os.waitpid(frozen, os.WUNTRACED)
    assert sorted(model({}).status for _ in range(20)) == [200] * 19 + [504]
    os.kill(frozen, signal.SIGCONT)
    eventually(lambda: {model({}).json for _ in range(4)} == {frozen, other})


def test_heartbeats_tell_sooner_and_what_had_not_begun_moves_once_serve_drops_it(linked, loop):
    client, model, replicas = linked(timeout_s=60)
    frozen, other = replicas

    async def freeze():
        os.kill(frozen, signal.SIGSTOP)
        os.waitpid(frozen, os.WUNTRACED)
        return [model.send({}) for _ in range(2)]

    caught = model.run(freeze()).result()
    eventually(lambda: [link.address for link in client.links] == [repr(replicas[other])])
    assert {model({}).json for _ in range(20)} == {other}
    loop.call_soon_threadsafe(client.set_replicas, {replicas[other]})
    assert [each.result(30).json for each in caught] == [other] * 2


def test_a_model_does_not_look_idle_while_its_ingress_is_frozen_or_dead(loop, start):
    async def listen():
        server = ChannelServer(type("Queue", (), {"depth": 0})(), Budget(1), {})
        return server, await server.listen("127.0.0.1")

    server, address = asyncio.run_coroutine_threadsafe(listen(), loop).result()
    assert server.backlog == 0  # A server need not have an ingress.
    ingress, _ = start(json.dumps(asdict(address)))
    eventually(lambda: server.ingress_seen_at > 0 and server.backlog == 0)
    os.kill(ingress, signal.SIGSTOP)
    eventually(lambda: server.backlog > 0)
    os.kill(ingress, signal.SIGCONT)
    eventually(lambda: server.backlog == 0)
    os.kill(ingress, signal.SIGKILL)
    eventually(lambda: not server.peers)
    assert server.backlog > 0
    server.ingress_seen_at -= 600
    assert server.backlog == 0
