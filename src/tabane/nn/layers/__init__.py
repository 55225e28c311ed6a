"""The Modules. Each holds its settings and Parameters, and calls one function of `nn.functional`."""
