"""Pretraining, from a text file to a model folder."""
