"""Judging a policy: reports, the evaluation callback, frontiers and plots."""
