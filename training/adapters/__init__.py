"""What adapting an existing model needs beyond the training core."""
