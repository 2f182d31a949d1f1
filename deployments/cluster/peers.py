"""The other replicas of this process's own deployment."""

from ray import serve

from . import ray_private


def own_id() -> str:
    return serve.get_replica_context().replica_tag


def if_eldest() -> set[str] | None:
    """Return the ids of the deployment's replicas, in any state.

    Return None unless this is the oldest running replica.
    """
    context = serve.get_replica_context()
    application = ray_private.applications().get(context.app_name, {})
    replicas = application.get("deployments", {}).get(context.deployment, {}).get("replicas", [])
    serving = sorted(
        (each["start_time_s"], each["replica_id"])
        for each in replicas
        if each["state"] == "RUNNING"
    )
    return (
        {each["replica_id"] for each in replicas} if serving and serving[0][1] == own_id() else None
    )
