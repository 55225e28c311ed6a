"""What every device shares: memory, the device protocol and counters."""
