"""Merges an ensemble's id maps by a vote. See docs/ensembles.md."""

from collections.abc import Sequence

import numpy as np

from noiseknob.datasets.base import IdMap
from noiseknob.tasks.base import Merged


def merge(members: Sequence[IdMap], vote_th: float) -> Merged:
    from scipy.sparse import csr_array

    flat = [member.ravel() for member in members]
    starts = np.flatnonzero(np.append(True, np.any([ids[1:] != ids[:-1] for ids in flat], 0)))
    lengths = np.diff(starts, append=len(flat[0]))
    runs = [ids[starts] for ids in flat]
    masks = sorted((np.flatnonzero(ids == id_) for ids in runs for id_ in np.unique(ids) if id_), key=bytes)
    if not masks:
        return Merged(np.zeros(members[0].shape, np.uint8), {})
    ends = np.cumsum([0, *map(len, masks)])
    covers = csr_array((np.ones(ends[-1]), np.concatenate(masks), ends), (len(masks), len(starts)))
    shared = ((covers * lengths) @ covers.T).toarray()
    iou = shared / (shared.diagonal() + shared.diagonal()[:, None] - shared)
    iou[iou <= 0.5] = 0

    groups = []
    while iou.any():
        group = np.flatnonzero(iou[iou.sum(1).argmax()])
        iou[group], iou[:, group] = 0, 0
        groups.append(group)
    groups = [group for group in groups if len(group) / len(members) >= vote_th]
    labels = np.argmax([np.zeros(len(starts)), *(covers[group].sum(0) for group in groups)], 0)
    output = np.repeat(labels.astype(np.min_scalar_type(len(groups))), lengths).reshape(members[0].shape)
    return Merged(output, {id_: len(groups[id_ - 1]) / len(members) for id_ in np.unique(labels).tolist() if id_})
