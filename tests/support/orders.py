"""A model that does as each request says, in each of the ways that a worker can run one."""

from . import cortex, write

_OBEY = """
import json, os, signal, sys, time
def load():
    if os.path.exists(os.environ.get("FAIL_IF", "")): raise OSError("the disk is gone")
    while os.path.exists(os.environ.get("HOLD_IF", "")): time.sleep(0.01)
seen = []
def stream(count, size=1, pause=0, mark=None):
    for n in range(count):
        time.sleep(pause)
        if mark: open(mark, "a").write(".")
        yield b"x" * size
def obey(order):
    seen.append(order.get("n"))
    if "touch" in order: open(order["touch"], "w").close()
    if "log" in order: open(order["log"], "a").write(f"{order['n']} ")
    while "gate" in order and not os.path.exists(order["gate"]): time.sleep(0.01)
    time.sleep(order.get("sleep", 0))
    if "fork" in order:
        if not (child := os.fork()): sys.exit(order["fork"])
        return {"status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}
    if "signal" in order: os.kill(os.getpid(), order["signal"])
    if "exit" in order: os._exit(order["exit"])
    if "raise" in order: raise RuntimeError(order["raise"])
    while "spin" in order: sum(range(10**12))  # It never lets go of the interpreter's lock.
    if "echo" in order: return order
    if "stream" in order: return stream(**order["stream"])
    return {"n": order.get("n"), "pid": os.getpid(), "seen": list(seen)}
"""
_SCRIPT = f"""{_OBEY}
def model_fn(d): load()
def input_fn(body, kind): return json.loads(body)
def output_fn(result, accept): return json.dumps(result) if isinstance(result, dict) else result
"""
_PREDICTOR = f"""{_OBEY}
class PythonPredictor:
    def __init__(self, config): load()
    def predict(self, payload): return obey(payload)
    def post_predict(self, payload): time.sleep(payload.get("sleep_after", 0))
"""


def plain(folder):
    return write(
        folder, {"inference.py": _SCRIPT + "def predict_fn(order, model): return obey(order)"}
    )


def batched(folder):
    code = _SCRIPT + "def predict_batch_fn(orders, model): return [obey(each) for each in orders]"
    return write(folder, {"inference.py": code})


def threaded(folder, threads=2):
    return cortex.project(
        folder, [cortex.predictor(threads_per_process=threads)], {"p.py": _PREDICTOR}
    )


# Each way that a model can run: its code, and its `workers`.
KINDS = {"plain": (plain, 1), "batched": (batched, 1), "several": (plain, 2)}
