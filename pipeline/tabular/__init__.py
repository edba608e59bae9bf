"""Exact reinforcement learning on finite MDPs."""
