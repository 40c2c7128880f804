"""The intermediate form: integer indices, scalar expressions over them, and a graph of tensors."""
