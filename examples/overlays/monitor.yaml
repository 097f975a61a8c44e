# Statistics in the logger, and a report at the end. Changes nothing in the run.
trainer:
  callbacks+:
    - class_path: lightning_gradkit.GradientStatsLogger
      init_args:
        prog_bar: true
    - class_path: lightning_gradkit.GradientReport
