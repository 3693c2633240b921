"""Real etcd servers, started and stopped by a test."""

import json
import urllib.request

from .harness import free_port, require


class Etcd:
    def __init__(self, lab, *flags, host="127.0.0.1", scheme="http", inside=(), name="solo", peers=None):
        peers = peers or {name: free_port()}
        self.lab, self.endpoint = lab, f"{host}:{free_port()}"
        url, peer_url = f"{scheme}://{self.endpoint}", f"http://127.0.0.1:{peers[name]}"
        cluster = ",".join(f"{member}=http://127.0.0.1:{port}" for member, port in peers.items())
        self.command = [
            *(*inside, require("etcd"), "--name", name, "--data-dir", f"etcd-{name}"),
            *("--listen-client-urls", url, "--advertise-client-urls", url, "--initial-cluster", cluster),
            *("--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url),
            *("--heartbeat-interval", 50, "--election-timeout", 500, *flags),
        ]
        self.start()

    def start(self):
        self.process = self.lab.spawn(*self.command, env={"ETCD_UNSUPPORTED_ARCH": "arm64"})

    def ready(self):
        self.process.expect("ready to serve client requests")
        return self

    def restart(self):
        self.process.kill()
        self.start()
        self.ready()

    def call(self, path, **body):
        request = urllib.request.Request(f"http://{self.endpoint}/v3/{path}", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as answer:
            return json.load(answer)

    def is_leader(self):
        status = self.call("maintenance/status")
        return status.get("leader") == status["header"]["member_id"]
