"""XOR in primitiv's dialect. Only the import differs from a program for primitiv itself."""

import numpy as np

from tabane.primitiv import Device, Graph, Model, Parameter, devices, functions as F, initializers, optimizers


class Perceptron(Model):
    def __init__(self, width):
        self.w1 = Parameter([width, 2], initializers.XavierUniform())
        self.b1 = Parameter([width], initializers.Constant(0))
        self.w2 = Parameter([1, width], initializers.XavierUniform())
        self.b2 = Parameter([], initializers.Constant(0))

    def forward(self, x):
        hidden = F.tanh(F.parameter(self.w1) @ x + F.parameter(self.b1))
        return F.parameter(self.w2) @ hidden + F.parameter(self.b2)


Device.set_default(devices.Naive(rng_seed=0))
graph = Graph()
Graph.set_default(graph)

model = Perceptron(width=8)
optimizer = optimizers.SGD(eta=0.1)
optimizer.add(model)

inputs = [np.array(pair) for pair in [(1, 1), (1, -1), (-1, 1), (-1, -1)]]  # a list of arrays is a batch
targets = [np.array([label]) for label in [-1, 1, 1, -1]]

for step in range(1, 201):
    graph.clear()
    outputs = model.forward(F.input(inputs))
    loss = F.batch.mean((outputs - F.input(targets)) ** 2)
    optimizer.reset_gradients()
    loss.backward()
    optimizer.update()
    if step % 40 == 0:
        print(f"step {step:3}  loss {loss.to_float():.6f}")

for pair, output in zip(inputs, outputs.to_list()):
    print(f"{pair[0]:+} xor {pair[1]:+} = {output:+.2f}")
