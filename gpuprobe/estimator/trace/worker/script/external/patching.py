"""Replacing a library's function with one that is given the original."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def replaces(owner: Any, name: str, *also: Any) -> Callable[[Function], None]:
    """The decorated function takes the place of `owner.name`, and is called with the original as its first argument.

    `also` are modules that export it under the same name. A release that lacks the function is left alone.
    """

    def replace(function: Function) -> None:
        if not hasattr(owner, name):
            return
        is_class_method = isinstance(inspect.getattr_static(owner, name, None), classmethod)
        original = getattr(owner, name).__func__ if is_class_method else getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        for place in (owner, *also):
            setattr(place, name, classmethod(replacement) if is_class_method else replacement)

    return replace
