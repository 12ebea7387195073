import numpy as np

from gaudi_serve.kernels.cpu.tiles import Tile, vector_tile


def best_tile(operand: type[np.generic], stored: type[np.generic], depth: int) -> Tile:
    return vector_tile(operand, stored)
