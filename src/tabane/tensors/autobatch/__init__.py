"""Automatic batching: like calls of different examples run together, forward and backward.

Such a graph rarely recurs, so it is not joined into one Program. Its calls are put into groups, and each group runs
a compiled Program whose row count is a run-time argument. All work for each call is done by NumPy, on whole arrays.
"""
