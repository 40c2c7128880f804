"""The Planner: decides what to compile and what to improve, by rules or with a language model."""
