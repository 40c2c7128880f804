"""The processes that hold a model. They ask the client for rewards, and tell it their progress."""
