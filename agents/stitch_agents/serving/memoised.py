"""Lets Dynamo trace through an `lru_cache` only where the cache makes no difference.

Dynamo ignores the cache, and puts the function's body in the graph. Any other call of such a
function is a graph break, at which Python makes the call.
"""
