# fp16 with a loss scale that has a floor. This replaces the list of plugins, since a Trainer takes
# one precision plugin. Leave `precision` unset.
trainer:
  plugins:
    - class_path: lightning_gradkit.GradKitPrecision
      init_args:
        precision: 16-mixed
