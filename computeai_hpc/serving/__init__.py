"""Deployments, interactive sessions, and the gateway that guards both."""
