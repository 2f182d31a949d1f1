"""The Hugging Face toolkit's family of the script contract, and Inference Endpoints' handler.py."""

from .contract import HuggingFaceContract

CONTRACT = HuggingFaceContract()
