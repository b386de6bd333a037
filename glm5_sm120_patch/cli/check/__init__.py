"""`check`: are the kernels, or a running server, right?"""
