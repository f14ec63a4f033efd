from tests.workloads.conftest import empty_offline_cache, real_file, tokenizer, write  # noqa: F401
