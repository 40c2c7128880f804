"""The Coder: writes CUDA, with the compiler or with a language model."""
