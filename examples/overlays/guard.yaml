# Skip steps whose gradient is not finite or spikes, and name the module at fault.
trainer:
  callbacks+:
    - class_path: lightning_gradkit.GradientGuard
      init_args:
        spike_sigmas: 6
