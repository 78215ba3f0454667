"""OpenAI's Responses, on top of chat completions.

No upstream is ever asked to create a response. So nothing is stored under a provider's secret, which all keys share.
"""
