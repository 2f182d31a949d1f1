import json

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.factor = float(
            json.loads(args["model_config"])["parameters"]["factor"]["string_value"]
        )

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = pb.get_input_tensor_by_name(request, "X").as_numpy()
        add = pb.get_input_tensor_by_name(request, "ADD")
        if x[0, 0] == -1:
            raise ValueError("raised")
        if x[0, 0] == -2:
            return pb.InferenceResponse(error=pb.TritonError("refused", pb.TritonError.INVALID_ARG))
        if x[0, 0] == -3:  # Neither the declared type nor the declared shape.
            return pb.InferenceResponse([pb.Tensor("Y", np.arange(5))])
        y = x * self.factor + (0 if add is None else add.as_numpy()[:, None])
        return pb.InferenceResponse(
            [pb.Tensor("Y", y.astype("f4")), pb.Tensor("HALF", y.astype("f2"))]
        )
