# ZeRO 2 on all GPUs. This replaces the plugins and the callbacks, because DeepSpeed has its own
# precision and can't recover from a lack of memory. Leave `accumulate_grad_batches` unset.
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.DeepSpeedStrategy
    init_args:
      stage: 2
  precision: bf16-mixed
  plugins: null
  callbacks:
    - class_path: lightning_gradkit.GradientHistogramLogger
    - class_path: lightning_gradkit.GradientGuard
    - class_path: lightning_gradkit.GradientNormClipping
      init_args:
        max_norm: 1.0
    - class_path: lightning_gradkit.GradientAccumulation
      init_args:
        batches: 4
