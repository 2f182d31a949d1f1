"""A Ray cluster of two nodes with a core each. It writes ./address and the second node's
./raylet.pid, and kills that node when told to. Any argument is the head's count of GPUs.
"""

import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster

cluster = Cluster()
try:
    options = {"num_cpus": 1, "object_store_memory": 200 * 2**20}
    cluster.add_node(include_dashboard=False, num_gpus=int(*sys.argv[1:]), **options)
    other = cluster.add_node(**options)
    cluster.wait_for_nodes()
    Path("raylet.pid").write_text(str(other.all_processes["raylet"][0].process.pid))
    Path("address.new").write_text(cluster.address)
    Path("address.new").rename("address")
    while True:
        if Path("kill-a-node").exists() and not Path("killed").exists():
            cluster.remove_node(other, allow_graceful=False)
            Path("killed").touch()
        time.sleep(0.1)
finally:
    cluster.shutdown()
