"""Scoring many policies from one sample."""
