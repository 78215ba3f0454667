"""Serve language models in OpenAI's and Anthropic's protocols."""
