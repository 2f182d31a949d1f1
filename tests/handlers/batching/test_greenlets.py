import subprocess
import sys

# torch takes a backtrace of the C stack for each error. Whether one that goes beyond a greenlet's
# own frames crashes depends on what lies there, so the calls are made from several depths.
RAISING_AFTER_A_PAUSE = """
import torch
from rehost.handlers.batching import scheduler

call, caught = scheduler.BatchedCall(lambda items: items, 16), []

def pause_and_raise(pause):
    pause(1)
    try:
        torch.zeros(1, 0)[:, -1]
    except IndexError:
        caught.append(1)

def at_depth(depth, work):
    return next(map(lambda _: at_depth(depth - 1, work), [0])) if depth else work()

for depth in range(6):
    at_depth(depth, lambda: scheduler.map_batched(pause_and_raise, [call] * 4))
    stream = scheduler.as_iterator(pause_and_raise)
    at_depth(depth, lambda: next(stream))
    at_depth(5 - depth, lambda: list(stream))
print(len(caught))
"""


def test_an_error_of_torchs_after_a_pause_does_not_crash_the_worker():
    assert subprocess.check_output([sys.executable, "-c", RAISING_AFTER_A_PAUSE]) == b"30\n"
