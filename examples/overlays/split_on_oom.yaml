# Halve a batch that runs out of memory, so that no data is lost.
trainer:
  callbacks+:
    - class_path: lightning_gradkit.OOMSplit
