"""What every training script shares: flags, hardware, checkpoints, guards and the dry run."""
