"""From a small language's raw sources to a dataset, a model, a GGUF file and a chat Space."""

import os

import lazy_loader

__version__ = "0.3.1"

# The libraries read these when they are imported, so they are set before any of them is.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
# On a GPU, transformers would fetch code from the Hub and run it.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")

# `__init__.pyi` lists the public names. Each is imported on first use, since many need an extra.
_import_export, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    try:
        return _import_export(name)
    except ModuleNotFoundError as error:
        from tiwizi.errors import describe_missing_extra

        if remedy := describe_missing_extra(error):
            error.add_note(remedy)
        raise
