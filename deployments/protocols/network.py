"""Finds out from Ray how requests reach this process."""

import re

import psutil
import ray

from ..cluster import ray_private
from .access import CALLER_HEADER, Network, is_loopback


def of_this_replica() -> Network:
    host, haproxy_lines = ray_private.proxy_settings()
    if haproxy_lines is None:  # Ray's own proxy passes on its caller's address.
        return Network(_own_addresses)
    names_caller = bool(
        re.search(rf"(?im)^ *option forwardfor header {CALLER_HEADER}$", haproxy_lines)
    )
    hides_caller = not (names_caller or is_loopback(host or ""))
    # Ray's default log format includes the path.
    logs_paths = not re.search(r"(?m)^ *log-format ", haproxy_lines)
    return Network(_own_addresses, names_caller, hides_caller, logs_paths)


def _own_addresses() -> set[str]:
    interfaces = psutil.net_if_addrs().values()
    nodes = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    return nodes | {each.address for addresses in interfaces for each in addresses}
