"""XOR: the smallest whole program. The model is written for one pair, and `tb.batched` runs it on all four.

python examples/xor.py
"""

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F


class Perceptron(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden = nn.Linear(2, width)
        self.out = nn.Linear(width, 2)

    def forward(self, pair):
        return self.out(tb.tanh(self.hidden(pair)))


tb.seed(0)
model = Perceptron(width=8)
optimizer = optim.SGD(model.parameters(), lr=0.5, momentum=0.9)

pairs = tb.batched([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])  # its shape is (2,): the batch is hidden
labels = tb.batched([0, 1, 1, 0])

for step in range(1, 201):
    loss = F.cross_entropy(model(pairs), labels).batch_mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 40 == 0:
        print(f"step {step:3}  loss {loss.item():.6f}")

for (a, b), answer in zip(pairs.tolist(), model(pairs).argmax().tolist()):
    print(f"{a:.0f} xor {b:.0f} = {answer}")
