"""Patches a text classifier, and shows that its answers stay the same.

Usage: python -m examples.patch_classifier [MODEL]
"""

from typing import Annotated

import torch
import typer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fusedml

TEXTS = ["A quiet, patient film that stays with you for days.", "Dull.", "I wanted to like it, and could not."]


def main(name: Annotated[str, typer.Argument()] = "distilbert/distilbert-base-uncased-finetuned-sst-2-english") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForSequenceClassification.from_pretrained(name).to(device)
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt").to(device)

    with torch.no_grad():
        stock = model(**batch).logits
        fusedml.patch(model)
        patched = model(**batch).logits

    print(fusedml.explain(model))
    for text, label in zip(TEXTS, patched.argmax(1).tolist(), strict=True):
        print(f"{model.config.id2label[label]}: {text}")
    print(f"Largest difference from the stock logits: {(patched - stock).abs().max():.1e}")


if __name__ == "__main__":
    typer.run(main)
