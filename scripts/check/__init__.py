"""Checks that drive draftree with real models, clients and proxies."""
