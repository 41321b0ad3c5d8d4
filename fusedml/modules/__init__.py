"""The torch modules, and the pieces that models are built from."""
