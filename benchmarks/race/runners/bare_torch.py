"""A hand-written eager PyTorch loop, with no logs."""

import torch

from benchmarks.race.clock import Clock
from benchmarks.race.data import Split
from benchmarks.race.runners import torch_parts as parts
from benchmarks.race.workloads import Workload


def run(workload: Workload, train: Split, valid: Split, clock: Clock) -> int:
    task, nets = workload.task, torch.nn.ModuleList(parts.build_all(workload))
    opts = [torch.optim.Adam(net.parameters(), **parts.ADAM) for net in nets]
    train_batches, valid_batches = parts.loaders(workload, train, valid)
    net, backward = nets[0], torch.Tensor.backward
    while not clock.is_done:
        nets.train()
        for inputs, labels in train_batches:
            if task == "generate":
                parts.gan_step(nets, opts, inputs, backward)
            else:
                parts.descend(opts[0], parts.loss_of(task, net(inputs), inputs, labels), backward)
        nets.eval()
        with torch.inference_mode():
            metrics = [parts.valid_step(task, nets, *batch) for batch in valid_batches]
        clock.end_epoch(sum(batch["loss"] for batch in metrics) / len(metrics))
    return parts.count_parameters(nets)
