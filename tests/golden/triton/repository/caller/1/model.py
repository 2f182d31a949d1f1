import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        calls = [
            pb.InferenceRequest(
                model_name="double", requested_output_names=["Y"], inputs=r.inputs()
            )
            for r in requests
        ]
        return [pb.InferenceResponse(call.exec().output_tensors()) for call in calls]
