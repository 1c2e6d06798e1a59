"""Importing this, before transformers, puts a stand-in in torchvision's place."""

import importlib.abc
import importlib.machinery
import sys
from unittest.mock import MagicMock


class _WithoutTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The engines import it for their models of images. It has no build for this torch, and no test calls it."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "torchvision":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __version__="0.29.2")

    def exec_module(self, module):
        pass


sys.meta_path.append(_WithoutTorchvision())
