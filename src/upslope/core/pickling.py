"""Users' code as bytes, for another process with the same Python."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """Code keeps the name of its file, which cloudpickle drops and a traceback needs."""
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def pickled(content: Any) -> bytes:
    """What `pickle.loads` makes the object from, even a lambda or a script's own class."""
    file = io.BytesIO()
    _Pickler(file).dump(content)
    return file.getvalue()
