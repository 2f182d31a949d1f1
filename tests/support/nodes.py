"""Serves ./serve.yaml on three nodes, each with its own cache. Kills one when told to."""

import os
import subprocess
import time

from ray.cluster_utils import Cluster

cluster = Cluster()
try:
    nodes = []
    for number, options in enumerate([{"num_gpus": 3, "resources": {"head": 1}}, {}, {}]):
        os.environ["REHOST_CACHE"] = os.path.abspath(f"cache-{number}")
        nodes.append(cluster.add_node(num_cpus=1, object_store_memory=100 * 2**20, **options))
    cluster.wait_for_nodes()
    serving = subprocess.Popen(["serve", "run", "--address", cluster.address, "serve.yaml"])
    while serving.poll() is None:
        if os.path.exists("kill-a-node") and len(nodes) == 3:
            cluster.remove_node(nodes.pop(), allow_graceful=False)
        time.sleep(0.1)
finally:
    cluster.shutdown()
