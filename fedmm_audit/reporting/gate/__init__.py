"""Evaluation of a run against a policy, for CI."""
