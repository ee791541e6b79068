"""Train a small transformer with `torch.compile(backend="mindrt")`, then run it frozen, and as an exported program."""

import torch
import torch.nn.functional as F
from torch import nn

import mindrt
from mindrt.compat import dynamo

DIGITS = 10


class Largest(nn.Module):
    """Learns to name the largest digit in a sequence of any length."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(DIGITS, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, DIGITS)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.embedding(digits)).amax(1))


def main() -> None:
    torch.manual_seed(0)
    module = Largest()

    # The forward and the backward graph both run on mindrt, and each is compiled once for all lengths.
    training = torch.compile(module, backend="mindrt", dynamic=True)
    optimiser = torch.optim.Adam(module.parameters(), 0.01)
    for step in range(121):
        digits = torch.randint(DIGITS, (64, 2 + step % 5))
        loss = F.cross_entropy(training(digits), digits.amax(1))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 40 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # Frozen weights are packed once, which is faster.
    frozen = torch.compile(module.eval(), backend="mindrt", options={"freeze": True})
    question = torch.tensor([[3, 1, 4, 1, 5], [2, 7, 1, 8, 2]])
    with torch.no_grad(), dynamo.record() as record:
        print("compiled:", frozen(question).argmax(1).tolist())
    print(record.stats())

    # An exported program becomes an ordinary Model, which takes and gives NumPy arrays.
    sizes = {"digits": (torch.export.Dim("batch"), torch.export.Dim("length", max=64))}
    model = mindrt.load(torch.export.export(module, (question,), dynamic_shapes=sizes))
    print(model.inputs)
    print("exported:", model.run({"digits": [[6, 0, 2]]})["output_0"].argmax(1).tolist())


if __name__ == "__main__":
    main()
