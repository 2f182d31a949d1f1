"""Run by a real SageMaker SDK's Python: executes the cells that `notebook.py` sends, one a line."""

import ast
import contextlib
import io
import json
import os
import sys
import time
import traceback

LONGEST_SLEEP_S = 0.25
real_sleep, real_time, skipped_s = time.sleep, time.time, 0
other_hosts = []


def short_sleep(seconds):
    """The SDKs sleep for up to 30 s between polls, and some read the clock to decide on one."""
    global skipped_s
    real_sleep(min(seconds, LONGEST_SLEEP_S))
    skipped_s += max(seconds - LONGEST_SLEEP_S, 0)


def refuse_other_hosts(event, arguments):
    """The SDKs swallow some failed calls, such as their usage reports, so each is noted too."""
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        other_hosts.append(arguments[0])
        raise OSError(f"A test may not call {arguments[0]}.")


def value_of(code, names):
    statements = ast.parse(code).body
    last = statements.pop().value if isinstance(statements[-1], ast.Expr) else ast.Constant(None)
    exec(compile(ast.Module(statements, []), "cell", "exec"), names)
    return eval(compile(ast.fix_missing_locations(ast.Expression(last)), "cell", "eval"), names)


def main():
    replies, names, printed = os.fdopen(os.dup(1), "w"), {"__name__": "__main__"}, io.StringIO()
    os.dup2(2, 1)
    time.sleep, time.time = short_sleep, lambda: real_time() + skipped_s
    sys.addaudithook(refuse_other_hosts)
    # The SDKs' loggers keep the stream that they find at import, so all cells share one.
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        for line in sys.stdin:
            cell, start = json.loads(line), printed.tell()
            names.update(cell["names"])
            try:
                reply = {"value": value_of(cell["code"], names)}
            except Exception:
                reply = {"error": traceback.format_exc()}
            reply |= {"printed": printed.getvalue()[start:], "other_hosts": other_hosts}
            text = json.dumps(reply, default=lambda each: getattr(each, "tolist", each.__repr__)())
            print(text, file=replies, flush=True)
            other_hosts.clear()


main()
