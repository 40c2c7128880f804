"""Serves a model's own calls: Dynamo traces each, and its graphs run as verified programs."""
