"""Helpers that know nothing about jobs or clusters."""
