"""torchft's lighthouse, which tells the slices of `slices.py` who takes part in each step.

python lighthouse.py

torchft's own command, `torchft_lighthouse`, does not start beside opentelemetry-sdk 1.46.
"""

import argparse
import signal

import tpu_dist.torchft  # noqa: F401
from torchft.coordination import LighthouseServer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bind", default="127.0.0.1:29510")
    parser.add_argument("--least", type=int, default=1, help="the fewest slices that may make a step")
    args = parser.parse_args()
    server = LighthouseServer(args.bind, args.least, join_timeout_ms=100, heartbeat_timeout_ms=3000)
    print(f"the lighthouse listens at {args.bind}", flush=True)
    signal.pause()
