"""Compiles every `step`-th case's peers, from `first`, into Inductor's cache."""

from __future__ import annotations

import sys

import torch

from ..kernels import contenders
from ..kernels.cases import SUITES


def main(first: int, step: int, device: torch.device, suites: tuple[str, ...]) -> None:
    for case in [case for suite in suites for case in SUITES[suite]][first::step]:
        peers = contenders.peers_for(case, device)
        compiled = {name: loss for name, loss in peers.items() if name.startswith("compiled")}
        trials = contenders.trials_for(case, device, compiled)
        for name in compiled:
            trials[name]()()
        del trials
        torch.cuda.empty_cache()  # other processes share the GPU
        print(case.label)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), torch.device("cuda", 0), ("gpu", "gpu-head"))
