"""The language-model loop. It runs in a client's process: only `job` may import torch."""
