"""What a Trainer's loaders say about their batches."""

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import default_collate


def takes_iterator(trainer: Trainer) -> bool:
    """Whether `training_step` fetches its own batches from `dataloader_iter`."""
    return is_param_in_hook_signature(trainer.lightning_module.training_step, "dataloader_iter", explicit=True)


def train_loaders(trainer: Trainer) -> list[object]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def batch_size(loader: object) -> int | None:
    return getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def loader_settings(trainer: Trainer) -> tuple[int | None, bool, bool]:
    """The arguments of a `BatchReader`."""
    loaders = train_loaders(trainer)
    collated = all(getattr(loader, "collate_fn", None) is default_collate for loader in loaders)
    combined = trainer.train_dataloader is not loaders[0]
    return None if combined else batch_size(loaders[0]), collated, combined


def loaders_differ(trainer: Trainer) -> bool:
    """Whether several training loaders will, sooner or later, give batches of different sizes."""
    return len({(batch_size(each), sized_len(getattr(each, "dataset", None))) for each in train_loaders(trainer)}) > 1


def batches_per_epoch(trainer: Trainer) -> float:
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()
    return trainer.num_training_batches
