import base64
import json
import os
from typing import Any

import litserve
import predictor

BATCH = int(os.environ["BENCH_BATCH"])


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.run = predictor.from_environment()

    def decode_request(self, request: dict[str, Any]) -> bytes:
        # LitServe takes JSON or forms only, so the images come in base64.
        return (
            base64.b64decode(request["image"])
            if "image" in request
            else json.dumps(request).encode()
        )

    def predict(self, x: Any) -> Any:
        return self.run(x) if BATCH > 1 else self.run([x])[0]


if __name__ == "__main__":
    server = litserve.LitServer(
        Api(max_batch_size=BATCH, batch_timeout=0.002 * (BATCH > 1)),
        accelerator="cpu",
        workers_per_device=int(os.environ["BENCH_WORKERS"]),
        timeout=False,
    )
    port = int(os.environ["BENCH_PORT"])
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False)
