"""For tools that look for a setup script. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
