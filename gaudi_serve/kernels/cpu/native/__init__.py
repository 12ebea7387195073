"""What the kernels stand on: pointers, vectors, a compile cache, memory and threads.

Nothing here knows about models.
"""
