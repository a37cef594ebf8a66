import jax
import numpy as np

from bdqn_jax.loops.packing import SMALL, Packing
from bdqn_jax.parallel import devices
from bdqn_jax.parallel.placement import Placement, on
from tests.tasks import loop_of


def test_a_packed_tree_comes_back_whole_and_its_large_leaves_are_not_copied():
    rng, by_seed = np.random.default_rng(0), Placement(seeds=2).by_seed
    shapes = [(2,), (2, 3, 4), (2, 0), (2, SMALL), (2, SMALL + 1)]
    tree = {
        dtype: [rng.integers(0, 200, shape).astype(dtype) for shape in shapes]
        for dtype in ("float32", "int32", "uint8", "bool")
    }
    packing = Packing(on(by_seed, tree), by_seed)
    packed = packing.pack(tree)
    assert [x.shape for x in packed.small.values()] == [(2, 13 + SMALL)] * 4
    back = packing.unpack(packed)
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), back, tree)
    assert all(back[dtype][-1] is tree[dtype][-1] for dtype in tree)


def test_a_host_tick_passes_few_arrays():
    loop = loop_of("CartPole-v1", backend="gymnasium", buffer_size=10**6, total_timesteps=10**6)
    assert len(jax.tree.leaves(loop.packing.shapes)) < len(jax.tree.leaves(loop.shapes)) / 3


def test_xla_flags_overrule_our_compiler_options(monkeypatch):
    options = devices.compiler_options.__wrapped__
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=256")
    assert "xla_cpu_prefer_vector_width" not in options()
    assert ("xla_backend_optimization_level" in options()) == devices.on_cpu()
