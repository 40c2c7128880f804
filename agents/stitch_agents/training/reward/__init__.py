"""What a reply earns: the Verifier's verdict, joined with a rubric."""
