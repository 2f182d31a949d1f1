"""Serves ./serve.yaml, and prints the status of each call in ./calls.json. It needs its own network.

Loopback gets 10.9.0.1/24. Any other address of that network can then call, and is no interface's.
"""

import fcntl
import http.client
import json
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import eventually
from support.cluster import Process

SIOCSIFADDR, SIOCSIFNETMASK = 0x8916, 0x891C

with socket.socket() as probe:
    for command, address in ((SIOCSIFADDR, "10.9.0.1"), (SIOCSIFNETMASK, "255.255.255.0")):
        given = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(address))
        fcntl.ioctl(probe, command, given)


def status(source, port, method, path, headers):
    connection = http.client.HTTPConnection("10.9.0.1", port, 30, (source, 0))
    with suppress(OSError):
        connection.request(method, path, "{}", {"Content-Type": "application/json", **headers})
        return connection.getresponse().status


def port_of(title):
    (process,) = server.all_titled(title)
    listening = [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    return next(each.laddr.port for each in listening if 30000 <= each.laddr.port < 31000)


with Process(["serve", "run", "serve.yaml"], Path.cwd(), Path("log").absolute()) as server:
    for path in ("/models/m/invoke", "/own"):
        eventually(
            lambda path=path: status("127.0.0.1", 8000, "POST", path, {}) == 200,
            240,
            lambda: server.log[-3000:],
        )
    found = [
        status(source, port if isinstance(port, int) else port_of(port), *rest)
        for source, port, *rest in json.loads(Path("calls.json").read_text())
    ]
print(json.dumps(found))
