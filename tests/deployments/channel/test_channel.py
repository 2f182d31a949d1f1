"""The ingress's client and real replicas' queues, over real connections and without Ray."""

import asyncio
import socket
from collections import Counter
from contextlib import suppress

import pytest
from rehost.deployments.channel.server import ChannelServer
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.cluster.state import State
from rehost.deployments.ingress.client import ModelClient
from rehost.deployments.requests.budget import Budget
from rehost.deployments.requests.pending import PendingRequest, Withdrawn
from rehost.handlers.errors import ModelNotFound
from rehost.handlers.worker import protocol
from support import eventually, orders
from support.local import request
from support.workers import Callers, Outcomes

EVERY_KIND = pytest.mark.parametrize("kind", orders.KINDS)


class Linked(Callers):
    def __init__(self, replicas):
        info = ModelInfo.of(replicas[0].running.args)
        self.client = ModelClient(State("m", "ready", info), lambda: None, None, Outcomes())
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
        self.servers.append(ChannelServer(replica.running.queue, Budget(300), {}))
        self.addresses.append(await self.servers[-1].listen("127.0.0.1"))


@pytest.fixture
def kind():
    return "plain"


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


@EVERY_KIND
def test_a_burst_is_split_evenly_and_callers_who_leave_are_dropped(linked, tmp_path):
    model = linked()
    running, waiting = model.hold(tmp_path, 8)
    assert model.depths == [len(running) // 2 + 4] * 2
    for caller in waiting:
        caller.cancel()
    eventually(lambda: sum(model.depths) == len(running))
    (tmp_path / "go").touch()
    assert [each.result().json["seen"] for each in running] == [[None]] * len(running)


@EVERY_KIND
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


@EVERY_KIND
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


@EVERY_KIND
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


@EVERY_KIND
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


def racing_with(model, step, count):
    """Sends requests in the turn of the loop in which `step` runs, before the ingress can know."""

    async def race():
        sent = [model._exchange(request({"n": n})) for n in range(count)]
        return await asyncio.gather(*sent, step())

    return model.run(race())


def test_requests_that_race_with_a_drain_are_answered(linked):
    model = linked()
    *answers, _ = racing_with(model, model.servers[0].drain, 8).result(60)
    assert [each.json["n"] for each in answers] == list(range(8))
    assert model.replicas[0].running.queue.admitted == 4


def test_requests_that_a_drain_misses_go_to_another_replica(linked):
    model = linked()

    async def give_up_waiting():
        (peer,) = model.servers[0].peers
        peer.close()

    *answers, _ = racing_with(model, give_up_waiting, 8).result(60)
    assert [each.json["n"] for each in answers] == list(range(8))
    assert model.replicas[0].running.queue.admitted == 0


def test_what_a_full_replica_refuses_as_it_drains_waits_for_its_successor(linked, tmp_path):
    model = linked(max_queue=1)
    model.link_to(model.addresses[:1])
    eventually(lambda: len(model.client.links) == 1)
    held = [model.send({"gate": str(tmp_path / "go")}) for _ in range(2)]
    eventually(lambda: model.depths == [2, 0])

    async def retire():
        model.client.links[0].retire()

    racing = racing_with(model, retire, 1)
    eventually(lambda: model.client._waiting or racing.done())
    model.link_to(model.addresses[1:])
    assert racing.result(60)[0].json["n"] == 0
    (tmp_path / "go").touch()
    assert [each.result(60).status for each in held] == [200, 200]


def test_a_connection_that_is_greeted_during_a_drain_is_closed(linked):
    model = linked(replicas=1)
    (address,), (server,) = model.addresses, model.servers
    with socket.create_connection((address.host, address.port), timeout=60) as late:
        model({})  # The replica has accepted the connection by the time that it answers this.
        model.run(server.drain()).result(60)
        with suppress(ConnectionError):
            late.sendall(address.secret.encode())
            assert late.recv(1) == b""
    assert not server.peers


def test_a_removed_model_answers_what_its_replica_has_and_refuses_the_rest(linked, tmp_path):
    model = linked(replicas=1, max_queue=3)
    running, waiting = model.hold(tmp_path, 3)

    async def remove():
        model.client.close()

    refused, _ = racing_with(model, remove, 1).result(60)  # The replica is full.
    assert (refused.status, model({}).status) == (404, 404)
    with pytest.raises(ModelNotFound):
        model.client.refuse_if_unable()
    (tmp_path / "go").touch()
    assert [each.result(60).status for each in running + waiting] == [200] * 4


@pytest.mark.parametrize("is_removed_first", [True, False])
def test_a_request_that_a_removed_model_had_not_begun_can_go_elsewhere(
    linked, tmp_path, is_removed_first
):
    model = linked(replicas=1)
    (running,), _ = model.hold(tmp_path, 0)
    pending = PendingRequest(request({"n": 7}))
    sent = model.run(pending.response(model.client.submit))
    eventually(lambda: model.depths == [2])
    (server,), call = model.servers, model.loop.call_soon_threadsafe
    (peer,) = server.peers
    call(server._server.close)
    if is_removed_first:
        call(model.client.close)
    call(peer.close)
    assert running.result(60).status == 502
    call(model.client.close)
    assert (type(sent.exception(60)), pending.request.body) == (Withdrawn, b'{"n": 7}')
    (tmp_path / "go").touch()
