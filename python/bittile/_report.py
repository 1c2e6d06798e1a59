"""The result of the tuner or of a comparison."""

import json
from typing import Any


class Report(dict[str, Any]):
    """Has the keys that the command prints under `--json`, and prints as the command does without."""

    def __init__(self, document: str, text: str) -> None:
        super().__init__(json.loads(document))
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        """False for a failed comparison, so that `assert report` means what it says."""
        return bool(self.get("success", True))
