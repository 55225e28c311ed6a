"""Branch-free approximations of the transcendental functions, in elementwise primitives.

Coefficients are listed from the lowest power. Each set is a minimax fit, solved as a linear program on Chebyshev
points; the coefficients were rounded one at a time, and the later ones refitted to absorb the error.
"""
