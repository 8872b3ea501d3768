"""data.exclude: documents whose tokens become padding. Every other token stays in its sequence and its step."""

import os
from collections.abc import Sequence
from functools import cache

import numpy as np

from codsworth.data.store import LINE_BITS, Store
from codsworth.errors import UserError, some


def exclude(stores: Sequence[Store], names: Sequence[str]) -> None:
    """Each name is STORE:DOCUMENT, as `codsworth find` gives them, or FILE:LINE. After a ?, it may be in no store."""
    unknown = {name for name in names if not name.startswith("?")}
    inputs = {file: _parts(file) for store in stores for file in store.inputs}

    @cache
    def meant(place: str) -> str | None:
        """By the ends of their paths, so that the working directory plays no part."""
        own = _parts(place)
        alike = [file for file, parts in inputs.items() if own and parts[-len(own) :] == own[-len(parts) :]]
        exact = [file for file in alike if inputs[file] == own]
        return exact[0] if exact else alike[0] if len(alike) == 1 else None

    for store in stores:
        documents = []
        files = {file: index for index, file in reversed(list(enumerate(store.inputs)))}
        by_source = {}
        for name in names:
            place, _, number = name.lstrip("?").rpartition(":")
            if place == store.name and int(number) < store.documents:
                documents.append(int(number))
                unknown.discard(name)
            elif (file := meant(place)) in files:
                by_source[(files[file] << LINE_BITS) + int(number)] = name
        for split in ("train", "val") if by_source else ():  # One that is held out is not trained on as it is.
            sources = np.memmap(store.file(f"{split}.sources"), "<i8", "r")
            found = np.flatnonzero(np.isin(sources, list(by_source)))
            unknown -= {by_source[source] for source in sources[found].tolist()}
            if split == "train":
                documents += found.tolist()
        store.excluded = store.spans_of(sorted(set(documents))).ravel()
    if unknown:
        raise UserError(
            f"data.exclude names {some(sorted(unknown))}, which is no document of this run's stores, or fits two. "
            "Make the list with `codsworth find`, on a run or a store of the same data and tokenizer."
        )
    if all(len(store.excluded) == 2 * store.documents for store in stores):
        raise UserError("data.exclude names every document, which leaves nothing to train on. Shorten the list.")


def _parts(path: str) -> list[str]:
    return [part for part in os.path.normpath(path).split("/") if part != ".."]
