"""The ops as PyTorch sees them: operators with shapes and gradients. Imported on first need."""
