"""Hosts in network namespaces."""

import os
import subprocess

import pytest

from .harness import require

SWITCH = "10.77.0.254"


class Network:
    """Hosts 0 to 2 on a switch. Every part is in a namespace of its own, with no way out and no DNS."""

    def __init__(self):
        self.tool = require("ip")
        self.names = {place: f"tpurun-{os.getpid()}-{place}" for place in ("switch", 0, 1, 2)}

    def ip(self, place, words):
        subprocess.run([self.tool, "-n", self.names[place], *words.split()], check=True, timeout=30)

    def build(self):
        for place, name in self.names.items():
            made = subprocess.run(
                [self.tool, "netns", "add", name], capture_output=True, text=True, timeout=30
            )
            if made.returncode:
                pytest.skip(f"no privilege to make network namespaces: {made.stderr}")
            self.ip(place, "link set lo up")
        self.ip("switch", "link add name switch up type bridge")
        self.ip("switch", f"address add {SWITCH}/24 dev switch")
        for host in range(3):
            self.ip("switch", f"link add port{host} up type veth peer name eth0 netns {self.names[host]}")
            self.ip(host, f"address add 10.77.0.{host + 1}/24 dev eth0")
            self.ip(host, f"address add fd77::{host + 1}/64 dev eth0 nodad")
            self.ip(host, "link set eth0 up")
            self.plug(host)

    def plug(self, host):
        self.ip("switch", f"link set port{host} master switch")

    def unplug(self, host):
        """Its packets vanish, and neither side is told."""
        self.ip("switch", f"link set port{host} nomaster")

    def inside(self, place):
        return [self.tool, "netns", "exec", self.names[place]]

    def remove(self):
        for name in self.names.values():
            subprocess.run([self.tool, "netns", "delete", name], capture_output=True, timeout=30)
