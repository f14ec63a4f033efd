from pathlib import Path

import pytest
import torch

from tests.embedded.support import save_adapter, save_model, start_engine

torch.set_num_threads(1)  # OpenMP's threads spin, and crawl when other tests share the cores


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("draft"), noise=0.01)


@pytest.fixture(scope="session")
def tiny_adapters(tmp_path_factory, tiny_model):
    kinds = {
        "plain": {},
        "everywhere": {"target_modules": "all-linear", "r": 8, "use_rslora": True},
        "patterned": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 32}},
        "one-layer": {"target_modules": ["down_proj", "k_proj", "up_proj"], "layers_to_transform": [1]},
    }
    return {
        name: save_adapter(tmp_path_factory.mktemp(name), tiny_model, seed, **settings)
        for seed, (name, settings) in enumerate(kinds.items())
    }


@pytest.fixture(scope="session")
def tiny_engine(tiny_model, tiny_adapters):
    return start_engine(tiny_model, adapters=tiny_adapters)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every test here needs torch, and most need a model."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)
