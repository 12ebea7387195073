"""`hpu_backend`: the real Dynamo traces each graph, and its first run is inspected op by op."""

from unittest.mock import patch

import torch
from torch._dynamo.exc import Unsupported
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from habana_frameworks import Violation, require
from habana_frameworks.torch._card import DTYPES, card, is_on_card

# The bridge runs these eagerly, between pieces of the graph.
DROPPED = {"index", "nonzero", "_unique2", "bincount", "addcmul"}
READS_TO_HOST = {"_local_scalar_dense", "item", "equal", "is_nonzero"}

# The ops that were looked up in the bridge's scripts/hpu_op.yaml and its compile backend.
# Look a new one up before adding it.
COMPILED = set(
    """
    _log_softmax _softmax _to_copy _unsafe_view abs add addmm alias all amax amin any arange argmax
    bitwise_and bitwise_not bitwise_or bitwise_xor __rshift__ bmm cat clamp clone constant_pad_nd
    cumsum div eq exp expand gather ge gelu gt index_copy index_copy_ index_select le log lt maximum
    mm mul native_layer_norm neg permute reciprocal scalar_tensor select silu slice sort split
    split_with_sizes squeeze sub sum t tanh topk transpose unsqueeze view where
    """.split()  # noqa: SIM905
)


class Inspection(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.scratch_bytes = 0  # twice the largest intermediate value stands for the workspace
        self.operands = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        require(name not in READS_TO_HOST, f"{name} reads back to the host inside a graph")
        with self:
            result = op.decompose(*args, **kwargs) if op.namespace == "aten" else NotImplemented
        if result is not NotImplemented:
            return result

        require(name not in DROPPED, f"the bridge drops {name} from compiled graphs")
        is_known = name in COMPILED or op.namespace in ("hpu", "_c10d_functional")
        require(is_known, f"{op} is not known to compile on Gaudi")
        has_nan = any(isinstance(arg, float) and arg != arg for arg in args)
        require(not has_nan, f"the bridge drops {name} from compiled graphs for its literal NaN")
        if name == "index_copy_":
            is_first_use = not any(x is args[0] for x in self.operands)
            require(is_first_use, "the bridge copies a whole cache unless its first use writes it")
        self.operands += _tensors(args)
        if name == "index_copy_" and args[0].dtype.itemsize == 1:  # which the CPU lacks
            op(args[0].view(torch.uint8), *args[1:3], args[3].view(torch.uint8))
            return args[0]
        result = op(*args, **kwargs)
        for tensor in _tensors(result):
            self._check_result(op, tensor)
        return result

    def _check_result(self, op, tensor):
        require(tensor.dtype in DTYPES, f"{op} gives {tensor.dtype}, which the card does not have")
        if tensor.dtype == torch.int64:
            require(op.overloadpacket.__name__ != "permute", "the bridge drops an int64 permute")
            require((tensor.abs() < 2**31).all(), f"{op} needs 64 bits, and the card has 32")
        if not (op.is_view or op._schema.is_mutable):
            self.scratch_bytes = max(self.scratch_bytes, 2 * tensor.nbytes)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


@torch._dynamo.register_backend
def hpu_backend(graph, example_inputs):
    is_static = all(isinstance(x, torch.Tensor) for x in example_inputs)
    require(is_static, "a dynamic shape drops fused attention from the graph")
    shapes = [tuple(x.shape) for x in example_inputs]
    require(not card.is_warm, f"a shape unseen in warm-up: {shapes}")
    card.num_compiles += 1
    has_fp8_cache = any(x.dtype == torch.float8_e4m3fn and x.ndim == 3 for x in example_inputs)
    is_inspected = False

    def run(*inputs):
        nonlocal is_inspected
        require(all(map(is_on_card, inputs)), "an input comes from the host or from an eager op")
        if is_inspected and not has_fp8_cache:
            return [card.adopt(x) for x in graph(*inputs)]
        with Inspection() as inspection, patch.object(card, "is_in_graph", True):
            outputs = graph(*inputs)
        card.grow_workspace(inspection.scratch_bytes)
        is_inspected = True
        return [card.adopt(x) for x in outputs]

    return run


def _compile_whole(function=None, *, backend="inductor", compile=torch.compile, **options):
    if backend != "hpu_backend":
        return compile(function, backend=backend, **options)
    compiled = compile(function, backend=backend, **options | {"fullgraph": True})

    def call(*args, **kwargs):
        try:
            return compiled(*args, **kwargs)
        except Unsupported as error:
            raise Violation(f"a graph break: {error}") from None

    return call


torch.compile = _compile_whole
torch._dynamo.decorators._disallow_in_graph_helper(False)(torch.distributed.all_reduce)
