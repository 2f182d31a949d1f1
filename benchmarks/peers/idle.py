"""A Serve application with none of rehost's code, which is never called."""

from ray import serve


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Idle:
    pass


app = Idle.bind()
