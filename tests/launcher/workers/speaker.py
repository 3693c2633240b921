"""A puppet that speaks to tpurun as a rank does. Its orders may use the functions here."""

import json
import os
import runpy
import signal
import socket
import sys
import threading
import time
from pathlib import Path

link = socket.socket(socket.AF_UNIX)
link.connect("\0" + os.environ["TPU_DIST_SUPERVISOR"])
counts = {
    "is_joined": True,
    "is_in_group": True,
    "takes_notice": False,
    "calls": 0,
    "steps": 0,
    "progress": 0,
}
state = {"stack": "in the loader", "is_training": False}


def send(**message):
    link.sendall(json.dumps(message).encode() + b"\n")


def pulse(**changes):
    counts.update(changes)
    send(pulse=counts)


def step():
    pulse(calls=counts["calls"] + 1, progress=counts["progress"] + 1)


def take_notice(save=lambda: None, code=0):
    """At SIGTERM or SIGUSR1, it saves and exits."""

    def stop(*_):
        send(stopping={"step": 7})
        save()
        print("saved")
        sys.exit(code)

    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, stop)
    pulse(takes_notice=True)
    print("armed")


def wait_for(name):
    print("awaiting", name)
    deadline = time.monotonic() + 90
    while not Path(name).exists() and time.monotonic() < deadline:
        time.sleep(0.02)


def answer():
    for line in link.makefile():
        print("asked", json.loads(line))
        if state["stack"]:
            send(stack={"text": state["stack"]})


def train():
    while True:
        if state["is_training"]:
            step()
        time.sleep(0.05)


send(hello={"local_rank": int(os.environ["LOCAL_RANK"])})
pulse()
for job in answer, train:
    threading.Thread(target=job, daemon=True).start()
runpy.run_path(str(Path(__file__).with_name("puppet.py")), globals())
