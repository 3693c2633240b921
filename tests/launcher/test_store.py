"""Each half of the TCPStore protocol against torch's other half."""

import os
import sys

from .harness import HERE, require

# Runs the same calls against torch's server and tpurun's. The first attempt then fails on purpose.
COMPARE = """
    import os, threading, time
    from datetime import timedelta
    from torch.distributed import TCPStore

    ours = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        raise SystemExit(print("keys after a restart:", ours.list_keys()))

    SHORT = timedelta(seconds=0.1)
    def later(store, call):
        other = store.clone()
        threading.Timer(0.1, lambda: eval(call, {"s": other})).start()

    CALLS = '''
        s.set("a", "1") | s.get("a") | s.set("", b"\\\\0\\\\xff") | s.get("") | s.set("e", "") | s.get("e")
        s.add("a", 41) | s.add("n", -2**40) | s.get("n") | s.append("a", "x") | s.append("new", "y")
        s.get("a") | s.compare_set("c", "x", "y") | s.check(["c"]) | s.compare_set("c", "", "y")
        s.compare_set("c", "z", "w") | s.compare_set("c", "y", "w") | s.check(["a", "c"])
        s.check(["a", "no"]) | s.wait(["a", "no"], SHORT) | s.multi_set(["p", "q"], ["1", "2"])
        s.multi_get(["q", "p", "new"]) | s.delete_key("p") | s.delete_key("p") | s.queue_push("Q", "1")
        s.queue_push("Q", "2") | s.queue_len("Q") | s.check(["Q"]) | s.num_keys() | s.queue_pop("Q")
        s.queue_pop("Q", False) | s.queue_pop("Q", False) | s.check(["Q"]) | s.queue_len("Q")
        later(s, "s.multi_set(['w1', 'w2'], ['', ''])") | s.wait(["w2", "a", "w1"])
        later(s, "s.add('w3', 1)") | s.get("w3") | later(s, "s.queue_push('R', 'r')") | s.queue_pop("R")
        s.barrier("alone", 2, SHORT) | later(s, "s.barrier('B', 2)") | s.barrier("B", 2) | s.get("B")
        s.set("big", bytes(range(256)) * 20000) | s.get("big") == bytes(range(256)) * 20000
        s.clone().add("new", 1) | s.clone().add("a", 1) | s.get("a") | sorted(s.list_keys())
    '''
    def outcome(call, s):
        try:
            return eval(call.strip())
        except Exception as error:
            return type(error)

    theirs = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    calls = [call for line in CALLS.strip().splitlines() for call in line.split("|")]
    for call in calls:
        expected, got = outcome(call, theirs), outcome(call, ours)
        assert got == expected and got not in (SyntaxError, NameError, TypeError), (call, got, expected)
    print("agreed on", len(calls))
    raise SystemExit(1)
"""


def test_torchs_client_cannot_tell_our_server_from_its_own(lab):
    job = lab.tpurun("--max-restarts 1", lab.script(COMPARE)).finish()
    assert job.out == "[rank0]: agreed on 50\n[rank0]: keys after a restart: []\n", job


def test_the_store_outlives_rank_0_and_holds_no_secret(lab):
    script = lab.script("""
        import os, time
        import torch.distributed as dist
        store, rank, _ = next(dist.rendezvous("env://"))
        if rank == 0:
            raise SystemExit(store.set("pid", str(os.getpid())))
        while os.path.exists(f"/proc/{int(store.get('pid'))}"):
            time.sleep(0.02)
        print(store.list_keys())
    """)
    assert lab.tpurun("--nproc-per-node 2", script).finish().out == "[rank1]: ['pid']\n"


def test_our_client_works_with_torchs_server(lab):
    script = lab.script("""
        import os, subprocess, sys
        from torch.distributed import TCPStore
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        store.set("from torch", "ping")
        store.add("counter", 40)
        subprocess.run(sys.argv[1:], env={**os.environ, "TORCH_STORE_PORT": str(store.port)}, check=True)
        assert store.get("from rust") == b"pong"
    """)
    manifest = HERE.parents[1] / "store" / "Cargo.toml"
    cargo = [require("cargo"), "test", "--manifest-path", manifest, "--test", "store", "--", "--ignored"]
    toolchain = {name: value for name, value in os.environ.items() if name.startswith(("CARGO", "RUST"))}
    lab.spawn(sys.executable, script, *cargo, env=toolchain).finish(timeout=600)


def test_the_store_takes_what_torchs_takes_and_tpurun_names_a_limit_that_is_passed(lab):
    script = lab.script("""
        import os
        from torch.distributed import TCPStore
        def outcomes(store):
            pieces = [bytes([number]) * (8 << 20) for number in range(9)]
            keys = [f"key{number}" for number in range(9)]
            for key, piece in zip(keys, pieces):
                store.set(key, piece)
            for piece in pieces[:2]:
                store.append("log", piece)
            yield store.multi_get(keys) == pieces and store.get("log") == pieces[0] + pieces[1]
            for key, value in ("large", bytes((8 << 20) + 1)), ("k" * 9000, b""):
                try:
                    (other := store.clone()).set(key, value)
                    yield other.add("count", 1)
                except Exception:
                    yield "dropped"
        print(*outcomes(TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)))
        print(*outcomes(TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))))
    """)
    job = lab.tpurun("", script).finish()
    assert job.out == "[rank0]: True dropped dropped\n" * 2, job
    for limit in "a value of size 8388609 is over the store's limit of 8388608", "a key of size 9001 is over":
        assert f"tpurun: the store dropped a client at 127.0.0.1: {limit}" in job.err
