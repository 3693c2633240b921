"""A worker that says what it was given. With `wait`, it then does as the test tells it."""

import json
import os
import sys
import time

given = json.dumps({**os.environ, "argv": sys.argv, "pid": os.getpid(), "ppid": os.getppid()})
# In one piece, as the workers of torchrun share one stdout.
sys.stdout.write(f"started {given}\n")
sys.stdout.flush()
order = f"order-{os.getpid()}"
while sys.argv[1:2] == ["wait"] and not os.path.exists("release"):
    if os.path.exists(order):
        with open(order) as file:
            code = file.read()
        os.remove(order)
        exec(code)
    time.sleep(0.02)
