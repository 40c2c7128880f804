"""`stitch optimize`: sets the loop up with language models, in the client's process."""
