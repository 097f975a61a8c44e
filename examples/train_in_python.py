"""The job of config.yaml through `Trainer(callbacks=[...])`: `python train_in_python.py [epochs]`."""

import sys

import lightning.pytorch as pl
from byte_lm import ByteLM, Text

import lightning_gradkit as kit

if __name__ == "__main__":
    pl.seed_everything(0)
    trainer = pl.Trainer(
        max_epochs=int(sys.argv[1]) if len(sys.argv) > 1 else 4,
        limit_train_batches=100,
        log_every_n_steps=10,
        plugins=[kit.GradKitPrecision("bf16-mixed")],
        callbacks=[
            kit.GradientHistogramLogger(every_n_steps=10),
            kit.GradientNormClipping(max_norm=1.0),
            kit.GradientAccumulation(batches=2, weight_by="tokens"),
            kit.OOMSkip(),
        ],
    )
    trainer.fit(ByteLM(), Text())
