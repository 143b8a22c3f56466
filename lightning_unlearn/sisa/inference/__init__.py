"""Running an ensemble's members for less than their sum, and compiling them for TorchScript."""
