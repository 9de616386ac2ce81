"""A pool of real processes on gloo, over loopback, that run a test's function together."""

import datetime
import multiprocessing.connection
import os
import socket
import traceback

import torch
import torch.distributed as dist

_PATIENCE_SECONDS = 600


def _serve(rank, world, store, connection):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_PATIENCE_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, world, rank)
    while job := connection.recv():
        function, arguments = job
        try:
            torch.manual_seed(0)
            function(rank, *arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, world, folder):
        self.world, self.folder, self.starts = world, folder, 0
        self.processes, self.connections = [], []

    def _start(self):
        self.starts += 1
        # Each rank would otherwise spend ten seconds importing these.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["rjm_fast", "torch._dynamo", "torch.distributed.fsdp"])
        for rank in range(self.world):
            ours, theirs = context.Pipe()
            arguments = (rank, self.world, self.folder / f"store{self.starts}", theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []

    def run(self, function, *arguments):
        """Call function(rank, *arguments) on every rank, and fail if one fails or hangs."""
        if not self.processes:
            self._start()
        for connection in self.connections:
            connection.send((function, arguments))
        waiting = list(self.connections)
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE_SECONDS)
                assert ready, "a rank hangs"
                for connection in ready:
                    failure = connection.recv()
                    assert failure is None, failure
                    waiting.remove(connection)
        except BaseException:
            self.stop()  # the others may be waiting for the one that failed
            raise
