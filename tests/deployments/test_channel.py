"""The ingress's client and real replicas' queues, over real connections and without Ray."""

import asyncio
import socket
from collections import Counter

import pytest
from rehost.deployments.channel.server import ChannelServer
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.cluster.state import State
from rehost.deployments.ingress.client import ModelClient
from rehost.deployments.requests.budget import Budget
from rehost.deployments.requests.pending import PendingRequest
from rehost.handlers.worker import protocol
from support import eventually, orders
from support.local import request
from support.workers import Callers

pytestmark = pytest.mark.parametrize("kind", orders.KINDS)


class Linked(Callers):
    def __init__(self, replicas):
        info = ModelInfo.of(replicas[0].running.args)
        self.client = ModelClient(State("m", "ready", info), lambda: None, None, lambda _: None)
        super().__init__(replicas[0].loop, self.client.submit)
        self.replicas, self.servers, self.addresses = replicas, [], []
        for replica in replicas:
            replica.run(self._listen(replica)).result()
        self.link_to(self.addresses)
        eventually(lambda: len(self.client.links) == len(replicas))

    def link_to(self, addresses):
        self.loop.call_soon_threadsafe(self.client.set_replicas, set(addresses))

    def hold(self, folder, count):
        """Sends that many, and returns once every worker is held by one."""
        sent = []
        for number in range(sum(each.running.pool.most for each in self.replicas)):
            marker = folder / f"began-{number}"
            sent.append(self.send({"touch": str(marker), "gate": str(folder / "go")}))
            eventually(marker.exists)
        waiting = [self.send({"n": n}) for n in range(count)]
        eventually(lambda: sum(self.depths) == len(sent) + count)
        return sent, waiting

    @property
    def depths(self):
        return [replica.running.queue.depth for replica in self.replicas]

    async def _listen(self, replica):
        self.servers.append(ChannelServer(replica.running.queue, Budget(300), {}, print))
        self.addresses.append(await self.servers[-1].listen("127.0.0.1"))


@pytest.fixture
def linked(spawn, tmp_path, kind):
    made = []

    def linked(replicas=2, **args):
        code, workers = orders.KINDS[kind]
        source = code(tmp_path / "m")
        made.append(Linked([spawn(source, workers=workers, **args) for _ in range(replicas)]))
        return made[-1]

    yield linked
    made[0].link_to([])
    eventually(lambda: not any(server.peers for server in made[0].servers))


def test_a_burst_is_split_evenly_and_callers_who_leave_are_dropped(linked, tmp_path):
    model = linked()
    running, waiting = model.hold(tmp_path, 8)
    assert model.depths == [len(running) // 2 + 4] * 2
    for caller in waiting:
        caller.cancel()
    eventually(lambda: sum(model.depths) == len(running))
    (tmp_path / "go").touch()
    assert [each.result().json["seen"] for each in running] == [[None]] * len(running)


def test_of_a_lost_replicas_requests_only_those_that_had_begun_fail(linked, tmp_path):
    model = linked()
    running, waiting = model.hold(tmp_path, 28)
    model.link_to(model.addresses[1:])
    (peer,) = model.servers[0].peers
    model.loop.call_soon_threadsafe(peer.close)
    eventually(lambda: model.depths == [0, len(running) // 2 + 28])
    (tmp_path / "go").touch()
    assert [each.result().json["n"] for each in waiting] == list(range(28))
    half = len(running) // 2
    assert Counter(each.result().status for each in running) == {200: half, 502: half}


def test_a_replica_that_drains_answers_what_it_has_and_gets_no_more(linked, tmp_path):
    model = linked()
    running, waiting = model.hold(tmp_path, 8)
    draining, before = model.run(model.servers[0].drain()), model.depths
    eventually(lambda: len(model.client.links) == 1)
    later = [model.send({}) for _ in range(4)]
    eventually(lambda: model.depths == [before[0], before[1] + 4])
    assert not draining.done()
    (tmp_path / "go").touch()
    assert {each.result().status for each in running + waiting + later} == {200}
    draining.result(30)


def test_a_caller_is_refused_only_when_every_replica_is_full(linked, tmp_path):
    model = linked(max_queue=4)
    model.hold(tmp_path, 8)
    refused = model({})
    assert (refused.status, "max_queue (4)" in refused.text) == (503, True)
    (tmp_path / "go").touch()


def test_without_the_secret_nothing_is_heard_or_said(linked):
    model = linked(replicas=1)
    (address,) = model.addresses
    order = protocol.Submit(0, "id", "POST", "", "", {}, b'{"n": "stranger"}')
    with socket.create_connection((address.host, address.port)) as stranger:
        stranger.sendall(b"0" * len(address.secret) + b"".join(protocol.encode([order])))
        assert stranger.recv(1) == b""
    assert model.replicas[0].running.queue.admitted == 0
    assert address.secret not in repr(address)


def test_a_stream_waits_for_its_reader(linked, tmp_path):
    model, mark, size = linked(replicas=1), tmp_path / "made", 1 << 16
    order = request({"stream": {"count": 400, "size": size, "mark": str(mark)}})
    window = protocol.STREAM_WINDOW // size

    async def read():
        response = await PendingRequest(order).response(model.client.submit)
        taken, ahead = 0, []
        while not mark.exists() or mark.stat().st_size < window - 1:
            await asyncio.sleep(0.01)
        async for chunk in response.chunks:
            taken += len(chunk)
            ahead.append(mark.stat().st_size - taken // size)
            await asyncio.sleep(0.002)
        return taken, max(ahead)

    taken, most_ahead = model.run(read()).result(60)
    assert (taken, most_ahead <= window + 2) == (400 * size, True)
