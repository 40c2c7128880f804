"""The processes that hold a model. They ask the front for rewards, and tell it their progress."""
