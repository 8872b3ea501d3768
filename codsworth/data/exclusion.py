"""data.exclude: documents whose tokens become padding. Every other token stays in its sequence and its step."""

import os
from collections.abc import Sequence

import numpy as np

from codsworth.data.store import LINE_BITS, Store
from codsworth.errors import UserError, some


def exclude(stores: Sequence[Store], names: Sequence[str]) -> None:
    """Each name is STORE:DOCUMENT, as `codsworth find` gives them, or FILE:LINE."""
    unknown = set(names)
    for store in stores:
        documents = []
        files = {os.path.abspath(file): index for index, file in enumerate(store.inputs)}
        by_source = {}
        for name in names:
            place, _, number = name.rpartition(":")
            if place == store.name and int(number) < store.documents:
                documents.append(int(number))
                unknown.discard(name)
            elif (index := files.get(os.path.abspath(place))) is not None:
                by_source[(index << LINE_BITS) + int(number)] = name
        for split in ("train", "val") if by_source else ():  # One that is held out is not trained on as it is.
            sources = np.memmap(store.file(f"{split}.sources"), "<i8", "r")
            found = np.flatnonzero(np.isin(sources, list(by_source)))
            unknown -= {by_source[source] for source in sources[found].tolist()}
            if split == "train":
                documents += found.tolist()
        store.excluded = store.spans_of(sorted(set(documents))).ravel()
    if unknown:
        raise UserError(
            f"data.exclude names {some(sorted(unknown))}, which is no document of this run's stores. "
            "Make the list with `codsworth find`, on a run or a store of the same data."
        )
