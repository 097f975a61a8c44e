"""What earlier batches show about an entry, which one batch alone may hide."""

from lightning_gradkit.batches.containers import WIDEST
from lightning_gradkit.batches.fields import Field, Path


class History:
    """Ten class names are not one for each sample, even when a batch or a chunk happens to have ten samples.

    Attributes:
        uneven: The paths of entries that have differed in length from their batch.
    """

    def __init__(self, collated: bool) -> None:
        self.collated = collated
        self.uneven: set[Path] = set()
        self._first_size: dict[Path, int] = {}
        self._varying: set[Path] = set()
        self._out_of_step: set[Path] = set()

    def note(self, columns: list[Field], size: int) -> None:
        for each in columns:
            if each.size is None or (len(self._first_size) >= WIDEST and each.path not in self._first_size):
                continue
            if self._first_size.setdefault(each.path, each.size) != each.size:
                self._varying.add(each.path)
            if each.size != size:
                self.uneven.add(each.path)
            if not size or each.size % size:
                self._out_of_step.add(each.path)

    def is_steady(self, path: Path) -> bool:
        """Whether the entry has had the same length in every batch."""
        return path not in self._varying

    def is_metadata(self, each: Field) -> bool:
        """Whether a list of numbers or text can't be several for each sample, as two captions for each image are."""
        return each.is_plain and (each.path in self._out_of_step or isinstance(each.value, tuple))
