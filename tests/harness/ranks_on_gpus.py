"""Run `vllm serve` with real ranks, on as many GPUs as there are, even one.

NCCL refuses two ranks on one card of one host. So where cards are too few, each rank is a node
with a host name of its own, and the nodes talk over loopback. They share a card by time slices:
the answers are right, and timings mean nothing.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict

import torch

from harness.engine import arguments, http_client, runner
from harness.engine.outcome import Worker
from harness.loopback import free_port

# None of these can connect two processes on one card.
SOCKETS_ONLY = {
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}


@contextlib.contextmanager
def started(scenario, checkpoint, folder):
    """Yields a Server at once, so that other work can overlap with its start.

    The scenario's batches are left to the caller, and its timeout covers the whole block.
    `folder` keeps each node's log.
    """
    server = Server(scenario, checkpoint, folder.resolve())
    watchdog = threading.Timer(scenario.timeout, server.stop)  # which also ends a hung request
    try:
        server.start()
        watchdog.start()
        yield server
    finally:
        watchdog.cancel()
        server.stop()


class Server:
    def __init__(self, scenario, checkpoint, folder):
        self._scenario, self._checkpoint, self._folder = scenario, checkpoint, folder
        self._connection = http_client.Connection(str(checkpoint.served.resolve()), free_port())
        self._deadline = time.monotonic() + scenario.timeout
        self._nodes = {}  # by log

    def start(self):
        order = {**asdict(self._scenario), "model": self._connection.model}
        self._folder.mkdir(parents=True, exist_ok=True)
        for stale in self._folder.glob("worker-*.json"):
            stale.unlink()
        (self._folder / "scenario.json").write_text(json.dumps(order))
        address = {"host": http_client.HOST, "port": self._connection.port}
        common = arguments.for_scenario(order) | address | {"enable_prompt_tokens_details": True}
        environment = runner._environment(self._scenario, self._checkpoint, self._folder)
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        ranks = common.get("tensor_parallel_size", 1) * common.get("pipeline_parallel_size", 1)
        cards = _cards() if self._scenario.device == "cuda" else []
        for number, (flags, variables) in enumerate(nodes(ranks, cards)):
            self._spawn(
                self._folder / f"node-{number}.log", common | flags, environment | variables
            )

    def connection(self):
        """Waits until the server answers. Raises with a node's log if it never will."""
        while not self._is_healthy():
            if time.monotonic() > self._deadline:
                first = next(iter(self._nodes))
                raise TimeoutError(f"no answer in {self._scenario.timeout} s{_end_of(first)}")
            for log, node in self._nodes.items():
                if node.poll() is not None:
                    raise RuntimeError(f"a node exited with status {node.returncode}{_end_of(log)}")
            time.sleep(0.5)
        return self._connection

    def workers(self):
        """What each rank has seen so far."""
        return [Worker(**json.loads(f.read_text())) for f in self._folder.glob("worker-*.json")]

    def stop(self):
        for node in self._nodes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)  # with the workers that it started
        for node in self._nodes.values():
            node.wait()

    def _spawn(self, log, flags, environment):
        command = ["serve", self._connection.model, *http_client._flags(flags)]
        with open(log, "w") as output:
            print("vllm", *command, file=output, flush=True)
            self._nodes[log] = subprocess.Popen(
                [sys.executable, "-m", "vllm.entrypoints.cli.main", *command],
                cwd=self._folder,  # not the checkout, whose package would hide an installed one
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _is_healthy(self):
        with contextlib.suppress(OSError), self._connection.request("GET", "/health", timeout=5):
            return True
        return False


def nodes(ranks, cards):
    """Each node's flags and environment variables. With no cards, the ranks are on the CPU."""
    if not 0 < len(cards) < ranks:
        return [({"distributed_executor_backend": "mp"}, {})]  # named, or vLLM would count the GPUs
    common = {
        "nnodes": ranks,
        "master_addr": http_client.HOST,
        "master_port": free_port(),
        "disable_custom_all_reduce": True,
    }
    return [
        (
            common | {"node_rank": rank} | ({"headless": True} if rank else {}),
            SOCKETS_ONLY
            | {"NCCL_HOSTID": f"node-{rank}"}
            | ({"CUDA_VISIBLE_DEVICES": cards[rank % len(cards)]} if len(cards) > 1 else {}),
        )
        for rank in range(ranks)
    ]


def _cards():
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def _end_of(log):
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-60:])
    return f"\n\nThe end of {log}:\n{tail}"
