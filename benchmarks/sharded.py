"""What `OOMSplit` adds to a healthy step where ranks wait for each other inside a pass."""

from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import lightning_gradkit as kit
from benchmarks.common import table
from benchmarks.steps import Transformer, race, report


class Sharded(Transformer):
    def configure_model(self):
        for module in (self.embed, *self.layers, self.head):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class Gathering(Transformer):
    def training_step(self, batch):
        return self.all_gather(super().training_step(batch), sync_grads=True).mean()


def _options(make_strategy, *callbacks):
    return lambda: {"strategy": make_strategy(), "callbacks": [callback() for callback in callbacks]}


def sharded():
    table("Cost of `OOMSplit` in a healthy step on 2 ranks", "Case", "Stock step", "Extra time")
    cases = {
        "FSDP2": (lambda: ModelParallelStrategy(2, 1), Sharded),
        "DDP with `all_gather` in `training_step`": (lambda: "ddp", Gathering),
    }
    for name, (make_strategy, model) in cases.items():
        stock, ours = _options(make_strategy), _options(make_strategy, kit.OOMSplit)
        report(name, race(stock, ours, repeats=12, ranks=2, turns=40, model=model))
