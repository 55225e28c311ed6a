"""From a Program to a list of kernels over planned memory. Nothing here depends on the device."""
