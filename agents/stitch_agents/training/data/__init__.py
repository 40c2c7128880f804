"""Problems, and the prompts and known replies that are made from them."""
