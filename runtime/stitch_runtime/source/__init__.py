"""The one parser of `.cu` files."""
