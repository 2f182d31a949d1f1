import json
import os

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "B", "data_type": "TYPE_BOOL", "dims": [-1]})
        config.add_output({"name": "ARGS", "data_type": "TYPE_STRING", "dims": [1]})
        config.set_max_batch_size(0)
        return config

    def initialize(self, args):
        self.args = {**args, "model_repository": os.path.basename(args["model_repository"])}

    def execute(self, requests):
        return [
            pb.InferenceResponse([pb.Tensor("ARGS", np.array([json.dumps(self.args)], object))])
            for _ in requests
        ]
