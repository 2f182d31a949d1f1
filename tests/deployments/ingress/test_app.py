import asyncio
from types import SimpleNamespace

from rehost.deployments.cluster.stopping import Gate
from rehost.deployments.ingress.app import Ingress
from rehost.deployments.ingress.telemetry import Telemetry


class Stopping(Ingress):
    def __init__(self, close):
        self._gate, self._router = Gate(), SimpleNamespace(close=close)
        self._models = SimpleNamespace(telemetry=Telemetry(None, {}))

    def __del__(self):
        """Only Serve can await the ingress's own."""


def test_each_round_of_a_stop_waits_for_the_one_close():
    began, may_end, ended = asyncio.Event(), asyncio.Event(), []

    async def close():
        began.set()
        await may_end.wait()
        ended.append(True)

    async def stop():
        ingress = Stopping(close)
        given_up = asyncio.create_task(ingress.refuse_new_requests())
        await began.wait()
        given_up.cancel()
        asyncio.get_running_loop().call_soon(may_end.set)
        assert (await ingress.refuse_new_requests(), ended) == (0, [True])

    asyncio.run(stop())
