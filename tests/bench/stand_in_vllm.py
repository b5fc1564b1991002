"""Takes the flags that benchmarks/vllm_peer.py gives vLLM, logs vLLM's line, and serves the model with Ekiden."""

import argparse
import os
import sys

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--disable-uvicorn-access-log", action="store_true")
memory = "gpu-memory-utilization", "kv-cache-memory-bytes", "kv-offloading-size"
for flag in "host", "port", "load-format", "speculative-config", *memory:
    parser.add_argument(f"--{flag}")
arguments = parser.parse_args()
print("Initializing a V1 LLM engine (v0.0.0) with config:", flush=True)
if arguments.kv_cache_memory_bytes == "1":
    sys.exit("the KV cache is too small")
flags = "--host", arguments.host, "--port", arguments.port, "--grpc-port", "0"
os.execv(sys.executable, [sys.executable, "-m", "ekiden", "serve", arguments.model, *flags])
