"""Embeds sentences without spending work on their padding.

Usage: python -m examples.embed_sentences [MODEL]
"""

from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from transformers import AutoModel, AutoTokenizer

import fusedml

QUERY = "How do I get a new card?"
CANDIDATES = ["Lost cards are replaced within a week.", "Rates change.", "The branch closes early on public holidays."]


def main(name: Annotated[str, typer.Argument()] = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = fusedml.patch(AutoModel.from_pretrained(name).to(device), unpad=True)
    batch = AutoTokenizer.from_pretrained(name)([QUERY, *CANDIDATES], padding=True, return_tensors="pt").to(device)

    with torch.no_grad():
        # Padded positions come back as zeros, so the sum needs no mask.
        query, *candidates = F.normalize(model(**batch).last_hidden_state.sum(1))

    print(QUERY)
    for text, embedding in zip(CANDIDATES, candidates, strict=True):
        print(f"  similarity {query @ embedding:5.2f}: {text}")


if __name__ == "__main__":
    typer.run(main)
