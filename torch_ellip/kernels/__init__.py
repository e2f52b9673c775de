"""Compiled code for the CPU: NumPy arrays in, NumPy arrays out.

A kernel does the plain, common case. It answers to the tolerance of the torch code, or declines a
problem, which the torch code then takes. Only ``compiled`` imports Numba, at the first launch.
"""
