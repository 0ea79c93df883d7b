"""Objects that stand where a model expects a tensor, and fail clearly when they are used as one."""

from typing import Any, Literal, NoReturn

from torch import Tensor

Form = Literal["rows", "tree", "split"]


class NotATensor(AttributeError, ValueError):
    """An `AttributeError` too, so that `hasattr` works on a placeholder."""


class Placeholder:
    refusal = (
        "packattn: this model reads its attention mask as a tensor, and packattn builds none. "
        'Load the model with attn_implementation="sdpa" or "eager"'
    )

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotATensor(self.refusal)

    __getattr__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __and__ = __rand__ = _refuse
    __or__ = __ror__ = __invert__ = __lt__ = __gt__ = _refuse

    def __getitem__(self, index: Any) -> Any:
        self._refuse()


class PlaceholderMask(Placeholder):
    """An `attention_mask` of packattn's own."""

    form: Form = "rows"

    def real_tokens(self) -> Tensor | None:
        """`[B, T]`: which tokens are not padding, if any may be."""
        return None
