import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        replies = []
        for request in requests:
            texts = pb.get_input_tensor_by_name(request, "TEXT").as_numpy()
            counts = np.array([[len(t), t.count(b" "), 0.1] for t in texts[:, 0]], "f4")
            seen = np.array(
                [[f"{texts.dtype} {t!r} {request.parameters()}"] for t in texts[:, 0]], object
            )
            replies.append(
                pb.InferenceResponse([pb.Tensor("COUNTS", counts), pb.Tensor("SEEN", seen)])
            )
        return replies
