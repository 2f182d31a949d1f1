"""Ray Serve as its guide shows it: a deployment around the stock model, with `@serve.batch`."""

import os
from typing import Any

import predictor
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

BATCH = int(os.environ["BENCH_BATCH"])


@serve.deployment(
    num_replicas=int(os.environ["BENCH_WORKERS"]),
    max_ongoing_requests=128,
    ray_actor_options={"num_cpus": int(os.environ["BENCH_THREADS"])},
    logging_config={"enable_access_log": False},
)
class Model:
    def __init__(self) -> None:
        self.run = predictor.from_environment()

    @serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=0.002)
    async def batched(self, bodies: list[bytes]) -> list[Any]:
        return self.run(bodies)

    async def __call__(self, request: Request) -> JSONResponse:
        body = await request.body()
        return JSONResponse(await self.batched(body) if BATCH > 1 else self.run([body])[0])


app = Model.bind()
