seed_everything: 0
trainer:
  max_epochs: 4
  limit_train_batches: 100
  log_every_n_steps: 10
  # Leave `precision` unset: the plugin takes its place.
  plugins:
    - class_path: lightning_gradkit.GradKitPrecision
      init_args:
        precision: bf16-mixed
  callbacks:
    - class_path: lightning_gradkit.GradientHistogramLogger
      init_args:
        every_n_steps: 10
    - class_path: lightning_gradkit.GradientNormClipping
      init_args:
        max_norm: 1.0
    - class_path: lightning_gradkit.GradientAccumulation
      init_args:
        batches: 2
        weight_by: tokens
    - class_path: lightning_gradkit.OOMSkip
data:
  text_file: null
  batch_size: 8
