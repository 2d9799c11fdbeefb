"""The plug-in that lets vLLM leave its routed experts on moed servers. See docs/vllm.md."""

import os


def register() -> None:
    """vLLM calls this in each of its processes. Without MOED_SERVERS it does nothing."""
    if os.environ.get("MOED_SERVERS", "").strip():
        # vLLM only logs an error that importing a plug-in raises, but stops for one from here.
        from moed.vllm._loader import install

        install()
