import json
from typing import Any

import predictor


class Handler:
    def initialize(self, context: Any) -> None:
        self.run = predictor.from_environment()

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[str]:
        return [json.dumps(result) for result in self.run([bytes(each["body"]) for each in data])]
