"""Loading models, devices and precision, the packed forward pass and the optimiser loop."""
