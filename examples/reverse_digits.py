"""Builds a model from the drop-in modules and the fused optimizer, and teaches it to reverse eight digits.

Usage: python -m examples.reverse_digits
"""

import torch
from torch import Tensor, nn

from fusedml import modules, optim

LENGTH, WIDTH = 8, 64


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits = nn.Embedding(10, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = modules.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, activation="gelu", batch_first=True)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, digits: Tensor) -> Tensor:
        return self.head(self.layer(self.digits(digits) + self.positions))


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, loss = Reverser().to(device), modules.CrossEntropyLoss()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)

    for _ in range(200):
        digits = torch.randint(10, (64, LENGTH), device=device)
        loss(model(digits).transpose(1, 2), digits.flip(1)).backward()
        optimizer.step()
        optimizer.zero_grad()

    digits = torch.randint(10, (1000, LENGTH), device=device)
    right = (model.eval()(digits).argmax(-1) == digits.flip(1)).all(1)
    print(f"Reversed {right.float().mean():.0%} of new sequences")


if __name__ == "__main__":
    main()
