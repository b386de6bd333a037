"""`check --url`: does a running server recall facts from all over a long prompt?"""
