"""Cortex projects: a cortex.yaml and the Python code that it names."""

from .contract import CortexContract

CONTRACT = CortexContract()
