import asyncio

import pytest
from rehost.deployments.cluster.stopping import Gate
from rehost.handlers.errors import Unavailable


def test_a_closed_gate_refuses_new_requests_and_counts_the_rest_until_they_end_in_any_way():
    async def story():
        gate, reply_sent = Gate(), asyncio.Event()

        async def request():
            gate.admit()
            await reply_sent.wait()

        answered, abandoned = asyncio.create_task(request()), asyncio.create_task(request())
        await asyncio.sleep(0)
        assert gate.close() == 2
        with pytest.raises(Unavailable, match="stopping"):
            await asyncio.create_task(request())
        abandoned.cancel()
        await asyncio.wait([abandoned])
        assert gate.close() == 1
        reply_sent.set()
        await answered
        assert gate.close() == 0

    asyncio.run(story())
