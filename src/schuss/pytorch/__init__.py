"""The one package that imports PyTorch. Everything else works without it."""
