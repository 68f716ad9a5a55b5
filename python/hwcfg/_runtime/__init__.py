"""What a training script calls first: HardwareConfig, detect_hardware(), launch() and bind()."""
