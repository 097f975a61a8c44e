# Clip norms that stand out from the recent ones. Leave `gradient_clip_val` unset.
trainer:
  callbacks+:
    - class_path: lightning_gradkit.ZClip
