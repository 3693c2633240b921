"""Two hosts on a cable, in network namespaces of their own, and all that passes between them.

`two_hosts.py FOLDER COMMANDS` must start in a new network namespace, which becomes the first host.
COMMANDS is JSON: each host's words. The packets' bytes end up in FOLDER/capture.
"""

import json
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

ADDRESSES = ["10.78.0.1", "10.78.0.2"]
SECONDS = 240
ALL_PROTOCOLS, SOL_PACKET, PACKET_STATISTICS = 3, 263, 6


def ip(inside, *lines):
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True, timeout=30)


def capture(tap, hosts):
    """Until both hosts have ended, or one has failed."""
    packets, deadline = [], time.monotonic() + SECONDS
    tap.settimeout(0.05)
    while time.monotonic() < deadline:
        try:
            packets.append(tap.recv(1 << 17))
        except TimeoutError:
            codes = [host.poll() for host in hosts]
            if None not in codes or any(codes):
                break
    return b"".join(packets)


def main(folder, commands):
    # It holds the second namespace until its input ends.
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    holder.stdout.readline()
    insides = [[], ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]]
    ip([], f"link add eth0 type veth peer name eth0 netns {holder.pid}")
    for inside, address in zip(insides, ADDRESSES, strict=True):
        ip(inside, "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 20)
    tap.bind(("eth0", ALL_PROTOCOLS))
    hosts = [subprocess.Popen([*inside, *words]) for inside, words in zip(insides, commands, strict=True)]
    try:
        (folder / "capture").write_bytes(capture(tap, hosts))
        _, dropped = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        print(f"the capture lacks {dropped} packets")
        return int([host.poll() for host in hosts] != [0, 0])
    finally:
        for host in hosts:
            host.terminate()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), json.loads(sys.argv[2])))
